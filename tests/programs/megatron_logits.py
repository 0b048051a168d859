"""python -m tests.programs.megatron_logits FOLDER: the real megatron-core runs each checkpoint."""

import sys
from pathlib import Path

from tests.oracles import megatron_logits

if __name__ == "__main__":
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        megatron_logits.main(folder, folder / "config.json", f"{folder}.npy")
        megatron_logits.cpu_patches = lambda: None
        sys.modules["megatron.core"].mpu.destroy_model_parallel()
