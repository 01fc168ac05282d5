"""Making Triton's interpreter faster without changing what it computes.

Most of its time goes to building the same few type objects again for each operation, so these patches cache them.
"""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # The overflow check only feeds an assertion that is off, and trebles the cost of integer arithmetic.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
    _patch_language_once_per_launch()
    _cache_types()
    _broadcast_by_cached_types()


def _patch_language_once_per_launch():
    """The interpreter patches the whole language again on each call of a helper."""
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    def launch_afresh(self, *arguments, **keywords):
        patched.clear()
        return launch(self, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _cache(owner, name, key_of):
    function, results = getattr(owner, name), {}

    def cached(*arguments, **keywords):
        key = key_of(*arguments, **keywords)
        if key not in results:
            results[key] = function(*arguments, **keywords)
        return results[key]

    setattr(owner, name, cached)


def _cache_types():
    """A type's name, such as "<['16', '32'], fp32>", is all that there is to it."""
    block_type, semantic = tl.block_type, interpreter.interpreter_semantic
    init_block, init_tensor, blocks, tensors = block_type.__init__, tl.tensor.__init__, {}, {}

    def init_cached_block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key]

    def init_cached_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self)
        self.__dict__ = {**tensors[type.name], "handle": handle}

    block_type.__init__, tl.tensor.__init__ = init_cached_block, init_cached_tensor
    _cache(block_type, "with_element_ty", lambda self, element: (self.name, element.name))
    _cache(block_type, "to_ir", lambda self, builder: self.name)
    _cache(interpreter, "_get_np_dtype", lambda dtype: dtype.name)
    _cache(semantic, "computation_type_impl", lambda a, a_flag, b, *flags: (a.name, a_flag, b.name, flags))
    _cache(semantic, "scalar_constant", lambda value, dtype: (repr(value), dtype.name))


def _broadcast_by_cached_types():
    """Triton broadcasts each pair of types once, and numpy repeats that for later values."""
    semantic, types = interpreter.interpreter_semantic, {}
    broadcast = semantic.broadcast_impl_value

    def spread(tensor, result, shape):
        if tensor.type.name == result.name:
            return tensor
        data = np.empty(shape, tensor.handle.data.dtype)
        data[...] = tensor.handle.data
        return tl.tensor(interpreter.TensorHandle(data, tensor.handle.dtype.scalar), result)

    def broadcast_again(left, right):
        key = left.type.name, right.type.name
        if key in types:
            left_type, right_type, shape = types[key]
            return spread(left, left_type, shape), spread(right, right_type, shape)
        left, right = broadcast(left, right)
        types[key] = left.type, right.type, tuple(map(int, left.shape))
        return left, right

    semantic.broadcast_impl_value = broadcast_again
