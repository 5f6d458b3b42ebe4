"""When a run took place, in words. `stage` is "before" (training), "fit", "validate" or "test"."""


def describe(stage: str, epoch: int, step: int) -> str:
    if stage == "before":
        return f"Resumed at step {step}" if step else "Before training"
    return (
        f"Epoch {epoch}, step {step}"
        if stage == "fit"
        else f"{'Test' if stage == 'test' else 'Validation'} at step {step}"
    )


def tick(stage: str, epoch: int, step: int) -> str:
    """Short enough for an axis of epochs."""
    if stage == "before":
        return "resume" if step else "start"
    return str(epoch) if stage == "fit" else stage
