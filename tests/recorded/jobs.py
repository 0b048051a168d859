"""The list of jobs.

A job is a source and a chain of steps, each of which reads what the one before it wrote. A step is
a command line without SRC and DST, a call (see `calls`) or an edit (see `edits`). In a step:

    .pt, as the first option    is the suffix of DST
    --plain                     leaves out --json
    --onto FOLDER               first copies FOLDER to DST
    SOURCE, CONFIG              are the chain's source and its config.json
    PREVIOUS                    is what the step before wrote; this step then reads SOURCE
    HERE                        is a folder to write in: stepN/in/here for the Nth step
"""

from tests.recorded import models
from tests.support.corpus import CORPUS, cases_in

TARGETS = (
    *("dcp", "deepspeed", "deepspeed-universal", "hf", "megatron", "megatron-legacy"),
    *("paddle", "torch", "verl", "vllm"),
)
TRAINERS = ("dcp", "deepspeed-universal", "megatron", "megatron-legacy", "paddle", "torch", "verl")
NAMINGS = ("hf", "megatron", "megatron-local", "paddle", "meta", "vllm")
SUFFIXES = (".safetensors", ".pt", ".pdparams")

ADAM = "corpus/dcp-fsdp2-adam-uneven"
LLAMA = "models/small"
WITH_STATE = (
    ADAM,
    "corpus/deepspeed-universal",
    "corpus/deepspeed-zero1-bf16",
    "corpus/megatron-dist-optim-reshardable",
    "corpus/paddle-tp2-tied",
    "corpus/verl-fsdp2",
    "models/qwen2-trained",
)
ONE_OF_EACH_FORMAT = (
    *WITH_STATE,
    "corpus/dcp-hf-writer",
    "corpus/hf-safetensors",
    "corpus/megatron-legacy-llama-tp2pp2",
    "models/meta-rows",
)
NO_CONFIG = "edit remove config.json"


def job(*steps, quick=False):
    return steps, quick


def each(start, *last_steps, quick=False):
    """Yield a job for each last step, after the source or the chain `start`."""
    for step in last_steps:
        yield job(*([start] if isinstance(start, str) else start), step, quick=quick)


def case_jobs(source):
    """What every checkpoint goes through."""
    quick = source in ONE_OF_EACH_FORMAT
    yield from each(source, "inspect", "inspect --plain", "verify", "open", "convert", quick=quick)
    yield job(source, "merge", "verify SOURCE", quick=quick)
    yield from each(source, *(f"convert --to {target}" for target in TARGETS), quick=quick)
    yield from each(source, *(f"merge {suffix}" for suffix in SUFFIXES))
    yield from each(source, *(f"merge --names {naming}" for naming in ("keep", *NAMINGS)))
    yield from each(source, "merge --state all", "merge --state optimizer", "convert --state model")
    yield from each(source, "convert --fsdp 2", "convert --tp 2", "convert --like SOURCE")
    yield job(source, "convert", "verify SOURCE")


def format_jobs(source):
    """The options, on one checkpoint of each format."""
    yield from each(
        source,
        "merge --plain --dtype fp16 --keep-dtype *norm*",
        "merge --plain --dry-run",
        "merge --verify --max-shard-size 20kB --max-memory 4KiB",
        "merge .pt --state all",
        "merge .pdparams --state all",
        "merge --state all --names hf",
        "merge --include *layers.0.* --state all",
        "merge --include nothing",
        "merge --rules given/rename.aoa",
        "convert --plain --verify",
        "convert --dry-run --to dcp --fsdp 3",
        "convert --state optimizer",
        "convert --dtype bf16",
        "convert --exclude *layers.1.*",
        "convert --rules given/rename.aoa",
        "convert --layout given/tp.toml",
        "convert --onto SOURCE",
        "convert --onto SOURCE --overwrite",
        "convert --onto corpus/hf-safetensors/ckpt --overwrite --dry-run --plain",
        "convert --pp 2",
        "convert --names hf",
        "convert --names megatron",
        "inspect --names hf",
        "inspect --include *norm* --html HERE/page.html --plain",
        "verify --plain --names megatron",
        "open names=hf state=all",
        "open names=vllm dtype=float16",
        "load",
        "load names=hf",
    )
    for target in ("dcp", "megatron", "paddle", "vllm"):
        yield job(source, f"convert --to {target} --state model --tp 2", "verify SOURCE")
    yield job(source, "verify --save HERE/digests.json", "verify PREVIOUS")
    yield job(source, "merge", "delta create PREVIOUS SOURCE HERE/stream")
    for damage in ("truncate", "remove", "flip"):
        yield from each((source, f"edit {damage}"), "inspect", "merge", "verify SOURCE --plain")


def pair_jobs(source):
    """There and back, and on to a third format, with the optimizer's state."""
    for first in TRAINERS:
        there = source, f"convert --to {first}"
        yield from each(there, *(f"convert --to {second}" for second in TRAINERS))
        yield from each(there, "convert --like SOURCE", "convert --like PREVIOUS", "inspect")
        yield from each(there, "verify SOURCE", "verify PREVIOUS", "merge --state all")
        yield job(source, f"convert --to {first} --state optimizer", "inspect")
        yield job(source, f"convert --to {first} --names keep")
        yield job(source, f"convert --to {first} --exclude *embed*")


def configured_jobs():
    """Cases that come without a config, with one that fits their names."""
    for target in TARGETS:
        yield from each((ADAM, NO_CONFIG), f"convert --to {target}")
        yield from each((ADAM, NO_CONFIG), f"convert --to {target} --config CONFIG")
        yield from each(
            ("corpus/megatron-dist-optim-reshardable", NO_CONFIG), f"convert --to {target}"
        )
    for case in cases_in(CORPUS):
        if case.startswith("megatron"):
            yield from each((f"corpus/{case}", NO_CONFIG), "merge", "convert --tp 2", "inspect")
            yield job(f"corpus/{case}", f"merge --config {LLAMA}/ckpt")
            for layout in ("--tp 4", "--pp 2 --vocab-multiple 8", "--ep 2", "--tp 3"):
                yield from each(
                    f"corpus/{case}",
                    f"convert --to megatron {layout}",
                    f"convert --to megatron-legacy {layout}",
                )
    for case in ("paddle-tp2-tied", "paddle-sharding3-flat"):
        config = "--config given/qwen2.json"
        yield from each(f"corpus/{case}", f"merge --state all {config}", f"convert --tp 2 {config}")
        for target in TARGETS:
            yield job(f"corpus/{case}", f"convert --to {target} {config}", "verify SOURCE")


def family_jobs(name):
    source, quick = f"models/{name}", name in models.FAMILIES
    is_sparse = any(part in name for part in ("moe", "mixtral", "deepseek"))
    experts = " --ep 2" if is_sparse else ""
    yield job(source, "inspect --plain")
    for naming in NAMINGS:
        yield job(source, f"merge --names {naming}", "merge --names hf", quick=quick)
    legacy = f"convert --to megatron-legacy --tp 2 --pp 2{experts}"
    yield job(source, legacy, "merge", quick=quick)
    yield job(source, "convert --to megatron", "edit args", "merge", quick=quick)
    yield job(source, "convert --to paddle --tp 2", "merge")
    yield job(source, "convert --to vllm --tp 2", "merge")
    yield job(source, f"convert --to dcp --tp 2 --fsdp 2{experts}", "merge")
    if not quick:
        return
    yield from each((source, legacy), "convert --to megatron", "verify SOURCE")
    yield job(source, legacy, NO_CONFIG, "convert --tp 1")
    yield job(source, f"convert --to megatron --tp 2{experts}", "convert --to vllm --tp 4")
    yield job(source, "convert --to megatron-legacy --pp 2 --vpp 2 --names megatron-local", "merge")
    yield from each(
        (source, "convert --to paddle --tp 2"),
        "convert --tp 1",
        "convert --to megatron",
        "merge --names keep",
        "convert --like PREVIOUS",
        "verify PREVIOUS",
    )
    yield from each(
        source,
        "convert --to verl --fsdp 2",
        "convert --to deepspeed-universal",
        "convert --to torch --tp 2 --pp 2",
        f"convert --to paddle --pp 2{experts}",
        "convert --to megatron-legacy --tp 4",
        "convert --to dcp --tp 3",
        "convert --to dcp --ep 3",
        "open names=vllm",
    )
    for glob in ("*.layers.1.*", "*.1.self_attn.o_proj.*", "*.1.self_attn.[qk]_*", "*.1.*mlp*"):
        yield job(source, f"edit drop {glob}", "merge --names megatron")
    yield job(source, "edit set config.json hidden_size=48", "merge --names megatron")
    unset = "head_dim=unset num_key_value_heads=unset tie_word_embeddings=unset"
    yield job(source, f"edit set config.json {unset}", "merge --names vllm")
    if is_sparse:
        for glob in ("*.experts.2.*", "*.2.*.gate.weight", "*.2.*expert*"):
            yield job(source, f"edit drop {glob}", "merge --names megatron")


def optimizer_jobs():
    for family in models.TRAINED:
        source = f"models/{family}-trained"
        yield job(source, "merge --state all")
        for target in ("megatron --tp 2", "paddle --tp 2", "deepspeed-universal", "verl --fsdp 2"):
            yield job(source, f"convert --to {target}", "convert --to dcp", quick=family == "llama")
    for kind in models.OPTIMIZERS:
        source = f"models/trained-{kind}"
        yield from each(source, "inspect", "merge .pt --state all --names megatron")
        yield job(source, "convert --exclude *layers.1.*")
        yield job(source, "merge --state all", "verify SOURCE --state all")
        for target in ("dcp", "deepspeed-universal", "megatron", "paddle", "verl"):
            yield job(source, f"convert --to {target}", "convert --to torch")
    for source in ("models/llama-trained", ADAM):
        for target in ("dcp", "paddle", "deepspeed-universal", "verl"):
            there = f"convert --to {target} --rules given/fuse.aoa"
            yield job(source, there, "convert --rules given/fuse.aoa --reverse")


def megatron_args_jobs():
    changes = {
        "llama": (
            *("apply_layernorm_1p=true", "attention_output_gate=true", "qk_l2_norm=true"),
            *("swiglu=false", "normalization=LayerNorm", "moe_mlp_glu_interleave_size=4"),
            *("position_embedding_type=learned_absolute", "position_embedding_type=yarn"),
            *("rotary_interleaved=true", "rotary_interleaved=true rotary_percent=0.5"),
            *("rotary_percent=0.5", "use_rope_scaling=true", "window_size=[15,0]"),
            *("window_size=7", "softmax_type=learnable", "use_mup=true", "mtp_num_layers=1"),
            *("bf16=true", "fp16=true", "rotary_base=unset", "vocab_size=unset"),
            *("ffn_hidden_size=unset", "untie_embeddings_and_output_weights=unset"),
            *("tokenizer_type=NullTokenizer", "num_attention_heads=4 num_query_groups=1"),
            "use_rope_scaling=true rope_scaling_factor=32.0",
            "tokenizer_type=NullTokenizer vocab_size=100 make_vocab_size_divisible_by=4 "
            "padded_vocab_size=104",
        ),
        "qwen3": ("add_qkv_bias=true", "add_bias_linear=true", "window_size=[15,0]"),
        "mixtral": ("moe_router_pre_softmax=true", "moe_layer_freq=2", "window_size=[15,0]"),
        "qwen3_moe": ("moe_router_pre_softmax=true", "moe_router_enable_expert_bias=true"),
        "glm4_moe": (
            "moe_shared_expert_intermediate_size=20",
            "moe_layer_freq=[1,0,1,1]",
            "rotary_percent=0.5 moe_router_num_groups=2 moe_router_topk_scaling_factor=2.5",
        ),
        "deepseek_v3": (
            *("qk_layernorm=false", "moe_router_score_function=softmax"),
            "rotary_scaling_factor=40",
            "rotary_scaling_factor=40 mscale=1.0 mscale_all_dim=1.0",
        ),
    }
    for family, settings in changes.items():
        for setting in settings:
            start = f"models/{family}", "convert --to megatron", f"edit args {setting}"
            yield from each(start, "merge")
            if family == "llama":
                yield from each(start, "merge --config CONFIG")
    written = LLAMA, "convert --to megatron"
    for edit in (
        "args rotary_interleaved=true",
        "args apply_layernorm_1p=true",
        "put given/interleaved.yaml release/run_config.yaml",
        "put given/zero-centred.yaml release/run_config.yaml",
        "put given/plain.yaml release/run_config.yaml",
        "put given/tagged.yaml context/model.yaml",
    ):
        yield job(*written, f"edit {edit}", "merge")
        yield job(*written, f"edit {edit}", "convert --like PREVIOUS")
        for step in ("merge --names keep", "convert --to megatron-legacy", "convert --tp 2"):
            yield job(*written, f"edit {edit}", step, "merge --config CONFIG")


def meta_jobs():
    for name in models.META:
        yield from case_jobs(f"models/{name}")
    for setting in (
        *("use_scaled_rope=true", "rope_theta=1000000", "rope_theta=500000.0", "max_seq_len=99"),
        *("n_heads=unset", "n_kv_heads=unset", "dim=0", "head_dim=8"),
    ):
        yield job("models/meta-rows", f"edit set params.json {setting}", "merge")
    for config in ("llama", "llama-square", "qwen3"):
        yield job("models/meta-rows", f"merge --config models/{config}/ckpt")
    for glob in ("params.json", "consolidated.00.pth", "consolidated.01.pth"):
        yield job("models/meta-rows", f"edit remove {glob}", "merge")


def naming_jobs():
    """Names that are in doubt, foreign or wrong, and what an output records about its own."""
    uses = "merge", "merge --names megatron", "merge --names paddle", "convert --to vllm", "verify"
    for edit in (
        "remove config.json",
        "rename '' module.",
        "rename '' model.",
        "rename '' other.",
        "rename model. transformer.",
        "rename layers blocks",
        "drop lm_head.*",
        "drop *embed*",
        "drop model.norm.*",
        "add extra.weight 4 4",
        "add extra.bias 4",
        "add v_head.summary.weight 1 32",
        "add model.layers.0.extra.weight 4",
        "add model.layers.0.self_attn.rotary_emb.inv_freq 2",
        "add model.layers.0.self_attn.q_proj.bias 32",
        "add model.layers.0.self_attn.qkv_proj.weight 48 32",
        "add model.layers.0.mlp.up_proj.weight 47 32",
        "add model.layers.7.input_layernorm.weight 32",
        "set config.json num_hidden_layers=3",
        "set config.json num_hidden_layers=1",
        "set config.json num_attention_heads=unset",
        "set config.json hidden_size=big",
        "set config.json vocab_size=90",
        "set config.json vocab_size=120",
        "set config.json tie_word_embeddings=true",
        "set config.json attention_bias=true",
        "set config.json model_type=unheard_of",
        "set config.json model_type=qwen3",
        "set config.json model_type=mixtral",
        "set config.json rope_interleave=false",
    ):
        yield from each((LLAMA, f"edit {edit}"), *uses)
    for encoding in ("utf-8-sig", "utf-16", "utf-32", "utf-16-le"):
        yield job(LLAMA, f"edit encode config.json {encoding}", "merge --names megatron")
    yield job("models/deepseek_v3", "edit set config.json model_type=kimi_k2", "convert --to vllm")
    yield from case_jobs("models/undescribed")
    for source in ("models/llama-square", "models/qwen2"):
        for step in (
            "merge --names paddle",
            "merge .pt --names vllm",
            "merge .pdparams --names keep",
            "convert --to dcp --names paddle --tp 2",
            "convert --to paddle --names keep",
            "convert --to verl --names megatron",
            "merge --names paddle --include *o_proj*",
        ):
            yield from each(
                (source, step),
                "merge --config CONFIG",
                "convert --to dcp",
                "merge --names keep --include *o_proj*",
                "merge --rules given/transpose.aoa",
                "merge --rules given/rename.aoa",
                "verify SOURCE",
                "verify PREVIOUS",
            )
        yield job(source, NO_CONFIG, "convert --to paddle", "merge --config CONFIG")
    for naming in NAMINGS[1:]:
        start = LLAMA, f"merge --names {naming}"
        yield from each(start, *(f"merge --names {other}" for other in NAMINGS))
        yield from each((*start, NO_CONFIG), "merge", "convert --to megatron", "verify SOURCE")
        yield job(*start, "edit set config.json model_type=unheard_of", "merge")
    wrapped = LLAMA, "edit rename '' module."
    yield from each(wrapped, "verify SOURCE", "verify PREVIOUS", "convert --like PREVIOUS")
    yield job(*wrapped, NO_CONFIG, "verify SOURCE")


def layout_jobs():
    for target in TARGETS:
        for options in (
            *("--tp 2", "--tp 16", "--pp 2", "--pp 3", "--vpp 2", "--ep 2", "--fsdp 3"),
            *("--vocab-multiple 8", "--tp 2 --names keep", "--layout given/stages.toml"),
        ):
            yield job(LLAMA, f"convert --to {target} {options}")
        yield job(LLAMA, NO_CONFIG, f"convert --to {target} --tp 2")
        yield job(LLAMA, "edit rename layers blocks", f"convert --to {target} --tp 2 --names keep")
    for source in (LLAMA, "models/llama-trained"):
        for layout in ("tp", "stages"):
            start = source, f"convert --to torch --layout given/{layout}.toml"
            given = f"--from-layout given/{layout}.toml"
            yield from each(start, "merge", f"inspect {given}", f"convert --to dcp {given}")
            yield from each(
                start, f"verify SOURCE {given}", "merge --from-layout given/columns.toml"
            )
    fused = "models/qwen2", "convert --to paddle --layout given/columns.toml"
    yield from each(fused, "merge", "convert", "convert --fsdp 2", "convert --to dcp --names keep")
    yield from each(fused, "open", "load", "merge .pdparams", "convert --names keep --tp 1")
    yield from each((*fused, NO_CONFIG), "merge", "convert --fsdp 2", "convert --to dcp", "open")
    yield job(*fused, NO_CONFIG, "merge --names keep", "merge --config CONFIG")
    yield job(
        "models/qwen2", "convert --to paddle", NO_CONFIG, "convert --layout given/columns.toml"
    )
    yield from each((LLAMA, "convert --to vllm --tp 2"), "convert", "convert --tp 4", "inspect")
    for target in TARGETS:
        yield job(LLAMA, "convert --to vllm --tp 2", f"convert --to {target}", quick=True)
    for other in ONE_OF_EACH_FORMAT:
        yield from each(LLAMA, f"convert --like {other}/ckpt", f"verify {other}/ckpt")


def rules_jobs():
    for case in sorted(path.name for path in (CORPUS / "aoa").iterdir()):
        source, rules = f"corpus/aoa/{case}/src.safetensors", f"--rules corpus/aoa/{case}/rules.aoa"
        yield job(source, f"convert {rules}", f"convert {rules} --reverse")
        if "reverse" in case:
            yield job(source, f"convert {rules} --reverse")
    fuse = "--rules given/fuse.aoa"
    for options in ("--fsdp 2", "--tp 2", "--layout given/tp.toml", "--names megatron"):
        yield job(LLAMA, f"convert --to dcp {fuse} {options}")
    yield from each(
        (LLAMA, f"merge {fuse} --verify"),
        f"merge {fuse} --reverse --names megatron",
        f"verify PREVIOUS {fuse}",
        f"convert --like PREVIOUS {fuse}",
        "load like=PREVIOUS rules=given/fuse.aoa",
    )
    restore = "--rules given/restore.aoa"
    yield job(LLAMA, "merge --rules given/rename.aoa", f"convert --to megatron {restore}")
    yield from each(
        LLAMA,
        f"inspect {fuse} --plain",
        f"merge {fuse} --dry-run --plain",
        f"merge {restore}",
        "merge --rules given",
        "merge --rules missing.aoa",
        "merge --rules 'a -> b'",
        """open 'rules=["model.norm.weight -> n"]'""",
        """open 'rules={"aoa_statements": ["model.norm.weight -> n"]}'""",
        "open rules=3",
    )


def fine_tune_jobs():
    lora = "corpus/dcp-lora"
    for source, config in ((lora, ""), ("corpus/deepspeed-zero3-lora", f" --config {lora}")):
        for options in ("fold", "adapter", "fold --dtype fp32 --keep-dtype *v_proj*"):
            yield job(source, f"merge --lora {options}{config}", quick=True)
    yield from each(
        lora,
        "merge --lora fold --state all",
        "merge --lora fold --names megatron --verify",
        "merge --lora fold --include *lora*",
        "merge --lora fold --exclude *lora_A*",
        "merge .safetensors --lora adapter --dtype bf16",
    )
    yield from each((lora, "merge --lora adapter"), "inspect", "merge --lora fold", "merge")
    for edit in (
        "remove adapter_config.json",
        *(
            f"set adapter_config.json {setting}"
            for setting in (
                *("use_rslora=true", "use_dora=true", "lora_alpha=unset", "r=4"),
                *("fan_in_fan_out=true", "peft_type=IA3", """'alpha_pattern={"q_proj": 3}'"""),
            )
        ),
    ):
        yield from each((lora, f"edit {edit}"), "merge --lora fold", "merge --lora adapter")
    yield from each(LLAMA, "merge --lora fold", "merge --dequantize")
    for name in models.QUANTIZED:
        source = f"models/{name}"
        yield job(source, "merge --dequantize", "verify", quick=True)
        yield job(source, "convert --to vllm", "merge")
        yield job(source, NO_CONFIG, "merge --dequantize")
        yield from each(
            source,
            "merge --dtype bf16",
            "merge --dequantize --dtype fp32 --keep-dtype *o_proj*",
            "merge --dequantize --include *o_proj.weight",
            "merge --exclude *scale*",
            "convert --to megatron",
            "convert --to megatron --dequantize --tp 2",
            "convert --to vllm --tp 2",
            "convert --to dcp --fsdp 2",
            "convert --to dcp --tp 2",
            "open dequantize=true",
        )
    for settings in (
        '{"weight_block_size": [4, 4]}',
        '{"config_groups": {"a": {"weights": {"block_structure": [8, 8]}}}}',
        '{"config_groups": {"a": {"weights": {"group_size": 8}}}}',
        '{"quant_method": "gptq"}',
    ):
        edit = f"edit set config.json 'quantization_config={settings}'"
        yield job("models/llama-fp8", edit, "merge --dequantize")


def template_jobs():
    """--like and verify, with another checkpoint that differs in one way."""
    for target in ("dcp", "verl", "torch"):
        for kind in ("frozen", "flattened", "sgd", "numbered"):
            other = f"models/trained-{kind}", f"convert --to {target}"
            yield from each(other, "convert --like models/llama-trained/ckpt")
        made = ADAM, f"convert --to {target}", "convert --to paddle"
        yield from each(made, "convert --like step1/in/here/dst", "convert --to dcp --names keep")
    for kind in models.OPTIMIZERS:
        yield job("models/llama-trained", f"convert --like models/trained-{kind}/ckpt")
        yield job("models/llama-trained", f"verify models/trained-{kind}/ckpt")
    for edit in (
        "add model.norm.weight 31",
        "add model.layers.0.self_attn.attn._k_scale 1",
        "drop lm_head.*",
        "put corpus/hf-safetensors/weights.safetensors other.safetensors",
    ):
        yield from each((LLAMA, f"edit {edit}"), "convert --like PREVIOUS", "verify PREVIOUS")
    yield job(ADAM, "merge .pdparams --state all", "verify PREVIOUS")
    yield job("models/trained-ema", "convert --to dcp", "verify SOURCE")
    yield job("models/trained-ema", "merge", "verify PREVIOUS")
    for options in ("", " --overwrite"):
        save = "verify --save HERE/digests.json"
        yield job(LLAMA, save, f"verify --save PREVIOUS{options}")


def packing_jobs():
    """Tensors that cannot simply be fused, cut or cast."""
    uses = "merge --names megatron", "convert --to vllm --tp 2", "convert --to dcp --tp 2"
    for edit in (
        "rename 0.mlp.up_proj.weight 0.mlp.up_proj.qweight",
        "add model.layers.0.mlp.up_proj.weight.absmax 4",
        "add model.layers.0.mlp.up_proj.weight_scale_inv 5 4",
        "add model.layers.0.mlp.up_proj.weight 48",
        "add extra.weight 6 6",
    ):
        yield from each((LLAMA, f"edit {edit}"), *uses, "merge --dtype bf16", "merge --dequantize")
    yield job(LLAMA, "edit add extra.weight 6 6", "convert --to torch --tp 2")
    for glob in ("*k_proj*", "*0.mlp.up_proj*"):
        yield from each(LLAMA, f"merge --names megatron --exclude {glob}")
    for family in ("glm4_moe", "ernie4_5_moe", "qwen3_moe"):
        yield job(f"models/{family}", "merge --dtype bf16", "convert --to paddle", "merge")
    for family in ("qwen2", "phi3"):
        cut = f"models/{family}", "convert --to paddle --tp 2"
        yield from each(cut, "convert --names paddle", "convert --fsdp 3", "merge .pdparams")
        yield job(*cut, NO_CONFIG, "convert --to dcp --fsdp 2", "merge --config CONFIG")
    for glob in ("config.json", "*rank-1*", "*rank-0*"):
        yield job(LLAMA, "convert --to vllm --tp 2", f"edit remove {glob}", "merge")
    for text in ("author=someone", "dtype=float32", "lm_head.weight=tied"):
        start = LLAMA, f"edit header {text}"
        yield from each(start, "merge", "merge --dtype bf16 --names meta", "convert --to dcp")
    yield job(LLAMA, "edit put given/tp.toml config.json", "merge")
    drawn = "--tensor model.layers.0.self_attn.o_proj.weight --plain"
    yield job("corpus/megatron-dist-llama-tp2pp2", f"inspect --names hf {drawn}")


def usage_jobs():
    yield from each(
        LLAMA,
        *(f"convert --to {name}" for name in ("meta", "dcp-hf", "unheard-of")),
        *(f"inspect --from {name}" for name in (*TARGETS, "meta", "dcp-hf", "other")),
        "merge .pth",
        "merge .bin",
        "convert .pt --to dcp",
        "convert .pt --tp 2",
        "convert .pdparams --fsdp 2",
        f"convert --to hf --like {ADAM}/ckpt",
        f"convert --fsdp 2 --like {ADAM}/ckpt",
        "convert --to dcp --tp 2 --layout given/tp.toml",
        "convert --to dcp --layout given/wrong.toml",
        "convert --to dcp --layout missing.toml",
        "convert --to dcp --tp 0",
        "convert --like missing",
        "convert --names megatron --vocab-multiple 8",
        "merge --names other",
        "merge --state optimizer",
        "merge --dtype int8",
        "merge --dtype fp64 --keep-dtype nothing",
        "merge --keep-dtype *norm*",
        "merge --reverse",
        "merge --exclude *",
        "merge --include *layers.{0..1}.mlp.* --exclude *.[du]*_proj.*",
        "merge --config missing.json",
        "merge --config given/tp.toml",
        "merge --max-memory 1",
        "merge --max-shard-size lots",
        "merge --max-shard-size 0.01MiB",
        "merge --quiet --plain",
        "inspect --tensor lm_head.weight --plain",
        "inspect --tensor nothing",
        "verify missing",
        "open names=other",
        "load misfit=lm_head.weight",
        "load misfit=nothing",
        quick=True,
    )
    for source in ("missing", "given", "given/tp.toml", "corpus", ADAM + "/ckpt/__0_0.distcp"):
        yield from each(source, "inspect", "merge")
    merged = ADAM, "merge"
    for options in ("--state all", "--state optimizer", "--include *norm*", "--dtype fp16"):
        yield from each(merged, f"verify SOURCE {options}", f"verify PREVIOUS {options} --plain")
    yield job(ADAM, "verify --save HERE/digests.json --state all", "verify PREVIOUS --state all")
    yield job(ADAM, "merge --state optimizer", "verify PREVIOUS")
    yield job(ADAM, "inspect --tensor lm_head.weight --plain")
    for options in ("", " --encoding overwrite", " --dtype bf16", " --names megatron --plain"):
        yield job(LLAMA, "edit flip", f"delta create SOURCE PREVIOUS HERE/stream{options}")
    for case in sorted((CORPUS / "delta").iterdir()):
        folder = f"corpus/delta/{case.name}"
        yield job(f"{folder}/base", f"delta apply SOURCE {folder}/stream HERE/local")
    for name in ("integer-keys", "megatron-entry-v1", "megatron-entry-v2", "remarks-v1"):
        yield from each(f"stored/{name}", "inspect", "merge", "convert")


def all_jobs():
    for case in cases_in(CORPUS):
        yield from case_jobs(f"corpus/{case}")
    yield from case_jobs("models/qwen2-trained")
    for source in ONE_OF_EACH_FORMAT:
        yield from format_jobs(source)
    for source in WITH_STATE:
        yield from pair_jobs(source)
    for name in (*models.FAMILIES, *models.VARIANTS):
        yield from family_jobs(name)
    for group in (
        *(configured_jobs, optimizer_jobs, megatron_args_jobs, meta_jobs, naming_jobs),
        *(layout_jobs, rules_jobs, fine_tune_jobs, template_jobs, packing_jobs, usage_jobs),
    ):
        yield from group()


def extra_jobs(folder):
    for part in ("corpus", "inputs"):
        for case in cases_in(folder / part):
            if not (CORPUS / case).exists():
                yield from case_jobs(f"extra/{part}/{case}")
