"""Training an adapter for the experts of a transformers model. These import transformers only when they are called."""

from torch import nn

from moe_backends.lora.adapter import Adapter


def add_trainable(model: nn.Module, rank: int = 16, alpha: float = 32, shared_outer: bool = False) -> int:
    """Freeze an accelerated model's routed experts, give them a trainable adapter, and select it. Return its number.

    Its factors are float32 parameters of the model. They start as in PEFT, with B zero, so the logits do not change.
    Other parameters stay as trainable as they were. Every rank of a parallel model must call this.

    Args:
        alpha: The update to a matrix is `alpha / rank * B @ A`.
        shared_outer: All experts of a layer share the A of gate and up, and the B of down.
    """
    from moe_backends.integrations.models import changing

    with changing(model):
        from moe_backends.integrations.transformers import patches, trainable

        patches.install_for_training()
        return trainable.add_trainable(model, rank, alpha, shared_outer)


def from_model(model: nn.Module) -> Adapter:
    """Return a copy, on the CPU, of the model's trainable adapter together with its active PEFT adapter, if any.

    Every rank of a parallel model, or of one that FSDP2 has sharded, must call this, and each gets the whole adapter.
    """
    from moe_backends.integrations.models import changing

    with changing(model):
        from moe_backends.integrations.transformers import trainable

        return trainable.from_model(model)
