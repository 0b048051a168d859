"""Deltas of the 2.2 GB model, with 2% of its elements changed."""

import subprocess

from bench.harness import OUT, Job, cp, reshard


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
    yield Job(
        "delta apply",
        stream,
        lambda base, stream: [apply_to_a_copy(base, stream), cp(base)],
        **limits,
    )
    yield Job(
        "delta apply, with no local copy yet",
        stream,
        lambda base, stream: [reshard("delta", "apply", base, stream, OUT), cp(base)],
        **limits,
    )
