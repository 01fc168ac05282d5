from moe_backends.base.guard import Guard
from tests.support.interrupting import check_ctrl_c_blocks_no_thread


def test_ctrl_c_in_a_change_blocks_no_other_thread():
    guard = Guard()
    check_ctrl_c_blocks_no_thread(lambda: guard.changing([]))
