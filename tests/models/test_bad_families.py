"""A bad file for --family is refused at once, with its path and the key."""

import pytest

import reshard
from tests.support import own_models
from tests.support.own_models import page_file

ACME, HYDRA = page_file("acme.toml"), page_file("hydra.toml")
IN_MEGATRON = '\n[[names."megatron megatron-local"]]\nunder = "decoder.layers.{layer}."\n'
NORM = 'conv_norm = "conv.norm."'
EXPERT = '{ expert_down = "decoder.layers.{layer}.mlp.down.{expert}." }'
QKV = "self_attention.linear_qkv."

# What to replace, or "" to add at the end; with what; and a part of the error.
IN_ACME = [
    ("version = 1", "version = true", "version must be 1, the one that this reshard reads, and is"),
    ('["acme"]', "[]", "model_types must list"),
    ('like = "llama"', 'like = "lama"', "like: no family has the model_type 'lama'. Did you mean"),
    ('like = "llama"', 'like = "acme"', "like: no family has the model_type 'acme'."),
    ('like = "llama"', "", "architecture is missing."),
    ("= true", '= "yes"', "rotates_neighbours must be true, false or an expression"),
    ("= true", "= \"flags('a')\"", "rotates_neighbours: there is no function flags here. Did you"),
    ("= true", '= true\nonly_for = ["nemo"]', "only_for: there is no framework nemo."),
    ("= true", "= true\noutside = []", "outside has no block with the role embedding."),
    ("= true", '= true\noutside = ["ends", "mlp"]', "outside or towers lists mlp, and so"),
    ("= true", '= true\ndefaults = { a = "true" }', "defaults.a is a value and no expression."),
    ("= true", "= true\nstated = { a = [2026-01-01] }", "stated.a has a date"),
    ("", "[defaults]\nrotates_neighbours = true", "defaults.rotates_neighbours is a key of the"),
    ("", "[sizes]\nkv_head = 2", "sizes.kv_head has no effect, since nothing uses it. Did you"),
    ("", "[nouns]\nhaeds = 'x'", "nouns.haeds has no effect"),
    ("", "[blocks.b]\nr = { shape = [1] }", "blocks.b has no effect. List it in layer"),
    ("", '[[groups.linears]]\nq = "wq."', "groups.linears has no effect."),
    ("", "[args.nemo]", "args.nemo: there is no trainer nemo."),
    ("", "[args.megatron]", "architecture is missing. A derived config names it."),
    ("", '[args.megatron]\nconfig = ["decodr"]', "args.megatron.config: there is no table of"),
    ("", "[args.megatron.keys.own]\na = 1", "args.megatron.keys.own has no effect."),
    ("", '[megatron_settings]\nswiglu = "false"', "megatron_settings.swiglu must be true or"),
    ("", "[megatron_settings]\na = []", "megatron_settings.a must be true or false or"),
    ("", '[megatron_settings]\nnormalisation = "x"', "Did you mean normalization?"),
    ("", "[megatron_settings]\napply_layernorm_1p = true", "is an older name. Write layernorm_"),
    (', "head_norms"', "", "names.hf hf-in-memory.q_norm has no effect, since no listed block"),
    ("{layer}.", "0.", "names.hf: 'model.layers.0.self_attn.W_pack.' lacks {layer}"),
    ("{layer}.", "{layer}.{layer}.", "has a number twice."),
    ('self_attn."', 'self_attn"', "names.hf hf-in-memory.under must end in a dot"),
    ('"W_pack."', '""', "names.hf hf-in-memory has an empty name."),
    ("", 'final_norm = "norm."', "has a layer's number, but final_norm is outside the layers."),
    ('"key_norm."', '"query_norm."', "names.hf: q_norm and k_norm are both called"),
    ('"key_norm."', '"o_proj."', "names.hf: k_norm and o are both called"),
    ('"q k v"', '"q k k"', "has a role twice."),
    ('"q k v"', '"q k v o"', "fuses q, k, v, o, which must then have the same tp"),
    ("", 'o = "o_proj"', "'model.layers.{layer}.self_attn.o_proj' is a module, so it must end"),
    ("", "as_row = true", "is stored as_row, but q, k, v is no vector."),
    ("", f'{IN_MEGATRON}"q k v" = "{QKV}"', 'needs order = "by_unit", as every linear_qkv has.'),
    ("", f'{IN_MEGATRON}"up gate" = "mlp.linear_fc1."', "must have its roles in the order gate up"),
    ("", f'{IN_MEGATRON}q = "self_attention.wq."', "would repeat what is in"),
    ("", f'{IN_MEGATRON}q_norm = "self_attention.qn"', "would be the tensor's whole name."),
    ("", f'{IN_MEGATRON}down = "mlp.linear_fc2."\ntransposed = true', "is not transposed."),
    ("", '[[names.megatron]]\no = "model.layers.{layer}.o."', "must be under decoder.layers."),
    ("", '[roots]\nhf = { "modl." = "net." }', "roots.hf has no effect, since no name starts with"),
    ("", '[roots]\nhf = { "model." = "net" }', "but a root's words end in dots."),
    ("", '[roots]\nhf = { "" = "model." }', "by roots. Start it with '', not 'model.'."),
    ("", "[lacks.nemo]\na = true", "lacks: there is no framework nemo."),
    ("", "[lacks.megatron]\na = \"has('q')\"", "lacks.megatron.a: there is no function has"),
    ("= true", '= true\ntied = "no"', "tied must be true, false or an expression"),
    ("= true", '= true\ntowers = ["mlp"]', "outside or towers lists mlp"),
    ("", 'order = "by_row"', "by_row is for several like roles."),
    ("", "minus_one = true", "is stored minus_one, but q, k, v is no vector."),
    ("", "minus_exp = true", "is stored minus_exp, but q, k, v is no vector."),
    ("", 'inside = "o"', "inside is 'o', which is no role that is as_is"),
    ('"q k v"', '"q+k v"', "joins q+k, which must then have the same units."),
    ('"q k v"', 'order = "by_unit"\n"q k+v"', "joined by +, so its order must be whole."),
    ("", 'written_for = "0.17"', "has a written_for that is not of the form"),
    ("", 'written_for = "vllm<0.17"', "would be written for every release."),
    ("", f'{IN_MEGATRON}o = "wo."\nuncut = true', "has uncut or a +, but the formats of megatron"),
    ("", '[roots]\nhf = { "model." = "{net}." }', "but a root's words end in dots."),
    ("", '[roots]\nmegatron = { "decoder." = "net." }', "must be under decoder.layers."),
    ("", '[[names.megatron]]\nembedding = "tokens."', "must be 'embedding.word_embeddings.weight'"),
    ("", f'{IN_MEGATRON}order = "on_axis"\n"gate up" = "mlp.in."', "has an axis before its rows"),
    ('"mlp"]', f'"experts"]\nnames.megatron = [{EXPERT}]', "must be under mlp.experts.local_exp"),
    ("", "transpose = true", "there is no key transpose. Did you mean transposed?"),
    ("", '[names.vllm]\nq = "wq."', "A list of tables has [[double brackets]]."),
    ("", '[sizes]\nwidth = "8 * layer"', "sizes.width is the same for all layers."),
    ("", f'[sizes]\nwidth = "1{"+1" * 9999}"', "sizes.width is no expression"),
    ("", f'[sizes]\nwidth = "1{"+1" * 300_000}"', "of at most 10,000 characters"),
    ("", f'[sizes]\ndepth = "{"-" * 9000}1"', "sizes.depth is no expression"),
    ("", f"a = {'[' * 9999}", "this is not valid TOML"),
    ("= true", '= true\ntowers = ["ends"]', "outside lists ends, and so does towers."),
    (
        "= true",
        '= true\ntowers = ["b"]\nblocks.b.v.as_is = true',
        "b.v is also a role of att",
    ),
    ("", '[stated_sizes]\na = "size(1)"', "stated_sizes.a: there is no function size here."),
]
IN_HYDRA = [
    ('title = "Hydra"', 'title = "Hydra"\nonly_for = ["vllm"]', "names.megatron has no effect."),
    ("item(", "items(", "kind: there is no function items here."),
    ("kind = ", "kinds_from = ", "there is no key kinds_from. Did you mean kind?"),
    ("conv_norm = {", "order.shape = [1]\nconv_norm = {", "order could not be given a name"),
    ("d_ff", "has('q')", "sizes.width: there is no function has here."),
    ("attn = [", '"attn conv" = [', "kinds has conv twice."),
    ("tp = 1", "tp = 1, needed = \"has('conv_y')\"", "conv_out.needed: there is no role conv_y."),
    ("tp = 1", "tp = 1, needed = \"lists('conv')\"", "conv_out.needed: there is no block conv."),
    ("tp = 1", 'tp = 1, units = "head_s"', "conv_out.units: there is no size head_s. Did you mean"),
    ("tp = 1", "tp = 1, repeats = true", "blocks.convolution.conv_out.repeats needs units"),
    ('conv_b conv_c conv_x" = {', 'conv_b conv_c conv_x conv_out" = {', "each of them once."),
    ('conv_out = "conv', 'order = "by_unit"\nconv_out = "conv', "none of conv_b, conv_c, conv_x"),
    ('"conv.out_proj."', '"conv.linear_fc1."', "is cut along axis 0 by megatron. It needs tp = 0"),
    ('conv_out = "conv', 'transposed = true\nconv_out = "conv', "conv_kernel is no matrix."),
    ('conv_norm = "norm1."', 'conv_norm = "norm2."', "conv_norm and mlp_norm are both called"),
    ("", "[args.megatron]", "args.megatron.config is missing."),
    (
        "",
        "[args.meta]\nconfig = ['k']\nkeys.k.a = 'size(1)'",
        "args.meta.keys.k.a: there is no",
    ),
    ("embedding = ", 'beside = "q"\nembedding = ', "beside q, which its layer never has."),
    ("[sizes]", "[blocks.mlp_norm]\nup.shape = [1]\n[sizes]", "blocks.mlp_norm.up has no effect"),
]


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def refusal(cli, *paths):
    """No checkpoint is there to be read, so the job has reached no key."""
    options = (word for path in paths for word in ("--family", path))
    return cli("merge", "nothing", "out", *options, status=2).stderr


@pytest.mark.parametrize(
    ("text", "old", "new", "complaint"),
    [(ACME, *case) for case in IN_ACME] + [(HYDRA, *case) for case in IN_HYDRA],
    ids=[complaint for _, _, complaint in IN_ACME + IN_HYDRA],
)
def test_a_fault_is_named_with_its_key(cli, work, text, old, new, complaint):
    assert old in text
    (work / "bad.toml").write_text(text.replace(old, new) if old else text + new)
    said = refusal(cli, "bad.toml")
    assert said.startswith("error: bad.toml: ")
    assert complaint in said


def test_what_is_no_such_file(cli, work):
    (work / "empty.toml").touch()
    (work / "config.json").write_text('{"model_type": "acme"}')
    assert "--family acme.toml does not exist." in refusal(cli, "acme.toml")
    assert f"--family {work} is a folder." in refusal(cli, work)
    assert "--family empty.toml has 0 bytes" in refusal(cli, "empty.toml")
    assert "config.json: this is not valid TOML" in refusal(cli, "config.json")
    with pytest.raises(reshard.UsageError, match="family is a path or a list of paths"):
        reshard.open("nothing", family=3)


def test_two_files_for_one_type(cli, work):
    for name in ("a.toml", "b.toml"):
        (work / name).write_text(ACME)
    assert "b.toml: model_types has acme, and so has a.toml." in refusal(cli, "a.toml", "b.toml")
    assert cli("families", "--family", "a.toml", "--family", "./a.toml").stdout.count("Acme") == 1


def test_a_circle_of_like(cli, work):
    for name, other in ("ab", "bc", "cb"):
        (work / name).write_text(f'version = 1\nmodel_types = ["{name}"]\nlike = "{other}"')
    said = refusal(cli, *"abc")
    assert "a: like goes round in a circle: a is like b is like c is like b." in said


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('["hidden", 1,', '["hiden", 1,', "conv_kernel.shape[0]: hiden is no size, and no key of"),
        (NORM, f'{NORM}{IN_MEGATRON}written_for = "megatron<1"\nconv_norm = "n."', "megatron-core"),
        ('"d_ff"', '"d_ff // 0"', "sizes.width cannot be worked out"),
        ('"conv_width"], tp = 0', '"conv_width"], tp = 0, units = "conv_width"', "do not divide"),
    ],
)
def test_a_fault_that_takes_the_config_to_find(cli, work, old, new, complaint):
    own_models.in_folder(work)
    (work / "bad.toml").write_text(HYDRA.replace(old, new))
    said = cli("convert", "hydra", "out", "--to", "dcp", "--family", "bad.toml", status=2).stderr
    assert said.startswith("error: bad.toml: ")
    assert complaint in said
