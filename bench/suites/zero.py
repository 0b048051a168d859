"""DeepSpeed's ZeRO-3 checkpoint of 2.5 GB, with 0.8 GB of master weights."""

import sys

from bench.harness import OUT, Command, Job, bytes_read, cp, reshard


def jobs(inputs):
    def script(label, *arguments):
        return Command(label, ["env", "DS_ACCELERATOR=cpu", sys.executable, *arguments], rounds=1)

    yield Job(
        "merge the ZeRO-3 checkpoint",
        lambda: [inputs.made("zero", "make_zero.py")],
        lambda src: [
            reshard("merge", src, OUT, "--json"),
            script("zero_to_fp32.py", src / "zero_to_fp32.py", src, OUT, "--safe_serialization"),
        ],
        most_ratio=0.5,
        most_mib=128,
        remark=lambda runs: f"reshard reads {bytes_read(runs['reshard']) / 1e9:.2f} GB",
    )
    yield Job(
        "convert it to Universal",
        lambda: [inputs.made("zero", "make_zero.py")],
        lambda src: [
            reshard("convert", src, OUT),
            cp(src),
            script(
                "ds_to_universal",
                *("-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"),
                *("--input_folder", src / "global_step1", "--output_folder", OUT),
            ),
        ],
        most_ratio=1.25,
        most_mib=128,
    )
