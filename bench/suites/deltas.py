"""Deltas of the 2.2 GB model, with 2% of its elements changed."""

import subprocess

from bench.harness import OUT, TO_MEMORY, Job, cp, reshard


def jobs(inputs):
    def models():
        return [inputs.model(), inputs.made("next-step", "make_next_step.py", inputs.model())]

    def stream():
        create = reshard("delta", "create", *models(), OUT)
        return [inputs.model(), inputs.built("stream", create.arguments)]

    def apply_to_a_copy(base, stream):
        apply = reshard("delta", "apply", base, stream, OUT)
        return apply._replace(
            prepare=lambda out: subprocess.run(
                [*apply.arguments[:-1], out, "--version", "0", "--quiet"], check=True
            )
        )

    limits = {"most_ratio": 1.5, "most_mib": 200}
    yield Job(
        "delta create",
        models,
        lambda old, new: [reshard("delta", "create", old, new, OUT), cp(old)],
        **limits,
    )
    applying = {
        "delta apply": lambda base, stream: [apply_to_a_copy(base, stream), cp(base)],
        "delta apply, with no local copy yet": lambda base, stream: [
            reshard("delta", "apply", base, stream, OUT),
            cp(base),
        ],
    }
    for name, commands in applying.items():
        yield Job(name, stream, commands, **limits)
        yield Job(f"to /dev/shm: {name}", stream, commands, most_ratio=2, most_mib=200, **TO_MEMORY)
