"""Tensor and pipeline parallel layouts."""

from bench.harness import DATA, OUT, Job, bytes_read, cp, reshard


def convert(source, options, label="reshard"):
    config = "--config", DATA / "llama.json"
    return reshard("convert", source, OUT, *config, "--json", *options.split(), label=label)


def jobs(inputs):
    for options, ratio, mib in (
        ("megatron-legacy --tp 4 --pp 2", 1.25, 160),
        ("paddle --tp 4", 1.5, 400),
    ):
        yield Job(
            f"the DCP to {options}",
            lambda: [inputs.dcp()],
            lambda src, options=options: [convert(src, f"--to {options}"), cp(src)],
            most_ratio=ratio,
            most_mib=mib,
        )
    yield Job(
        "the DCP to megatron-legacy --tp 8",
        lambda: [inputs.dcp()],
        lambda src: [
            convert(src, "--to megatron-legacy --tp 8"),
            convert(src, "--to megatron-legacy --tp 2", "--tp 2"),
        ],
        remark=lambda runs: (
            f"reads {bytes_read(runs['reshard']) / bytes_read(runs['--tp 2']):.3f} x its bytes"
        ),
    )
