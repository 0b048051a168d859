"""The mean of three checkpoints."""

from bench.harness import OUT, Command, Job, reshard

READ_THREE_WRITE_ONE = 'cat "$1"/* "$2"/* >/dev/null && cp -r "$3" "$4"'


def jobs(inputs):
    def models():
        step = inputs.made("next-step", "make_next_step.py", inputs.model())
        return [inputs.dcp(), inputs.model(), step]

    yield Job(
        "average three of 2.2 GB, one of them a DCP",
        models,
        lambda *sources: [
            reshard("average", *sources, OUT),
            Command("cat two, cp one", ["sh", "-c", READ_THREE_WRITE_ONE, "sh", *sources, OUT]),
        ],
        most_ratio=1.3,
        most_mib=160,
    )
