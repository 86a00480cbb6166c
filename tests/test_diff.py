"""`trainermon diff` on files: its output, aliases, secrets and limits."""

import json
import sys
import time
from pathlib import Path

import pytest

from monitor.cli.main import main
from monitor.resources import read_resource
from monitor.setups import diff, in_words
from tests.harness import run_python

NOTHING = {"added": {}, "removed": {}, "changed": {}}


@pytest.fixture
def compare(capsys):
    def run(**files):
        names = [name.replace("_", ".") for name in files]
        for name, content in zip(names, files.values(), strict=True):
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["diff", *names, "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status == (result != NOTHING)
        return result

    return run


def test_two_scripts(compare):
    assert compare(
        a_sh="export A=1\ntorchrun --nproc_per_node 8 t.py --num-layers 24 --fp16 --lr 1e-4",
        b_sh="export A=2\ntorchrun --nproc-per-node=4 t.py --lr=0.0001 --num_layers 32 --bf16",
    ) == {
        "added": {"bf16": True},
        "removed": {"fp16": True},
        "changed": {"launcher.nproc_per_node": [8, 4], "num_layers": [24, 32], "env.A": [1, 2]},
    }


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("trainermon run -c m.yaml train.py --lr {}", "lr"),
        ("uv run --no-sync train.py --lr {}", "lr"),
        ("uv tool install ruff\nuv tool run --from torch torchrun --nnodes {} train.py", "launcher.nnodes"),
        ("uvx --from torch torchrun --nnodes {} train.py", "launcher.nnodes"),
        ("uv --no-cache --directory /x run python train.py --lr {}", "lr"),
        ("make CUDA=1 NCCL=1 ARCH=sm_90\nuv run ruff check .\npython train.py --lr {}", "lr"),
        ("uv run --no-sync torchrun --nnodes {} train.py", "launcher.nnodes"),
        ("tune run --nproc_per_node 4 finetune --config full optimizer.lr={}", "optimizer.lr"),
        ("axolotl train a.yml --lr {}", "lr"),
        ("ours model=x data=y lr={}", "lr"),
    ],
)
def test_other_ways_to_start_training(compare, command, key):
    assert compare(**{f"{name}_sh": command.format(n) for n, name in enumerate("ab", 1)})["changed"] == {key: [1, 2]}


def test_what_a_script_has_beside_its_programs_is_compared_or_named(compare, capsys):
    script = "#PBS -l nodes=2\necho 'stage: 2' >d\nsed -i s/2/{}/ d\nours --fast\nuv sync\npython t.py --ds d"
    assert compare(a_sh=script.format(1), b_sh=script.format(3))["changed"] == {
        "ds.edited_by": ["sed -i s/2/1/ d", "sed -i s/2/3/ d"]
    }
    main(["diff", "a.sh", "b.sh"])
    text = capsys.readouterr().out
    assert 'not compared: "ours".' in text and "#PBS lines" in text


@pytest.mark.parametrize(
    ("suffix", "text", "key"),
    [
        ("sh", "export TORCH_VERSION={0}; python t.py --margin {0}", "env.TORCH_VERSION"),
        ("sh", "python t.py --dataset-version {0} --margin {0} --conversion {0}", "dataset_version"),
        ("sh", "uv run --python {0} t.py --margin {0}", "launcher.python"),
        ("yaml", "data: {{version: {0}, margin: {0}}}", "data.version"),
    ],
)
def test_a_version_keeps_its_last_zero(compare, suffix, text, key):
    files = {f"a_{suffix}": text.format("3.10"), f"b_{suffix}": text.format("3.1")}
    assert compare(**files)["changed"] == {key: ["3.10", 3.1]}


def test_yaml_as_other_programs_write_it(compare):
    first = "betas: !!python/tuple [0.9, 0.95]\nout: !ref a/<seed>\nnet: !new:Net {width: 3}\nbf16: yes\nlr: 0.10\n"
    second = "betas: [0.9, 0.95]\nout: !ref b/<seed>\nnet: !new:Other {width: 3}\nbf16: true\nlr: 0.1\n"
    assert compare(a_yaml=f"---\n{first}---\ntorch: '1.10'", b_yaml=f"{second}---\ntorch: '1.1'\n---\n")["changed"] == {
        "out": ["!ref a/<seed>", "!ref b/<seed>"],
        "net.(tag)": ["!new:Net", "!new:Other"],
        "document2.torch": ["1.10", 1.1],
    }


@pytest.mark.parametrize(
    "line",
    [
        "export AZURE_MONITOR_KEY=hunter/hunter",
        "python t.py --secrets.image_key hunter-hunter",
        "python t.py --header 'Basic am-9hunter'",
        "echo 'password: XXX' >c\nsed -i s/XXX/hunter/ c\npython t.py --config c",
        "echo 'login: __PASSWORD__' >c\nsed -i -e s/a/b/ -e 's|__PASSWORD__|hunter|g' c\npython t.py --config c",
    ],
)
def test_secrets_that_look_ordinary_stay_hidden(compare, line):
    found = json.dumps(compare(a_sh="python t.py", b_sh=line if "python" in line else f"{line}\npython t.py"))
    assert "<secret>" in found and "hunter" not in found


def test_a_quoted_number_with_more_zeros_is_the_same_number(compare):
    assert not compare(a_json='{"a": "0.010", "b": "1.00"}', b_json='{"a": "0.01", "b": 1.0}')["changed"]


def test_ordinary_settings_are_not_taken_for_secrets(compare):
    settings = {"cond_stage_key": "caption", "first_token": 5, "task": "Basic arithmetic", "data": "abfss://train@a/b"}
    settings |= {"ntoken": 267735, "n_token": 9, "d_key": 64, "low_pass": 0.5, "data_key": "images"}
    assert compare(a_json="{}", b_json=json.dumps(settings))["added"] == settings


def test_yaml_and_json_are_compared_by_their_values(compare):
    assert compare(
        a_yaml="base: &base {eps: 1e-8, on: true}\nadam: {<<: *base, betas: [0.9, 0.95]}\nsets: [{w: 1}, {w: 2}]\nn: 1",
        b_json='{"base": {"eps": 0.00000001, "on": true}, "adam": {"eps": 1e-8, "on": 1, "betas": [0.9, 0.99]},'
        '"sets": [{"w": 1.0}], "n": NaN, "none": null}',
    ) == {
        "added": {"none": None},
        "removed": {"sets.1.w": 2},
        "changed": {"adam.on": [True, 1], "adam.betas": [[0.9, 0.95], [0.9, 0.99]], "n": [1, "nan"]},
    }


def test_toml_is_compared_by_its_values_and_keeps_its_secrets(compare):
    assert compare(
        a_toml='day = 2024-05-01\nhf_token = "abcdefgh"\n[adam]\nlr = 3e-4 # peak\nclip = inf\n[[sets]]\nw = 1_000',
        b_yaml="day: 2024-05-01\nadam: {lr: 0.0003, clip: 1}\nsets: [{w: 1000}]",
    ) == {"added": {}, "removed": {"hf_token": "<secret>"}, "changed": {"adam.clip": ["inf", 1]}}


@pytest.mark.parametrize(
    ("suffix", "text"), [("yml", "a:\n  b: 1\n\n"), ("json", '{\n"a": {"b": 1}\n}\n\n'), ("toml", "[a]\nb = 1\n\n")]
)
def test_a_config_saved_on_windows_reads_the_same(compare, suffix, text):
    windows = b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    assert compare(**{f"a_{suffix.upper()}": windows, "b_json": '{"a.b": 2}'})["changed"] == {"a.b": [1, 2]}


def test_one_setting_is_matched_across_megatron_hugging_face_and_deepspeed(compare):
    megatron = "python t.py --micro-batch-size 4 --lr 1e-4 --clip-grad 1.0 --bf16"
    hugging_face = "python t.py --per_device_train_batch_size 8 --learning_rate 1e-4 --max_grad_norm 1 --bf16 True"
    assert compare(a_sh=megatron, b_sh=hugging_face) == NOTHING | {"changed": {"micro_batch_size": [4, 8]}}
    deepspeed = {"train_micro_batch_size_per_gpu": 4, "optimizer": {"params": {"lr": 2e-4}}, "bf16": {"enabled": True}}
    result = compare(a_sh=megatron, b_json=json.dumps(deepspeed | {"gradient_clipping": 1}))
    assert (result["changed"], result["added"]) == ({"lr": [1e-4, 2e-4]}, {})


def test_an_alias_never_hides_a_setting_that_both_sides_spell_alike():
    difference = diff({"lr": 1, "learning_rate": 2}, {"learning_rate": 1})
    assert difference.as_json() == {"added": {}, "removed": {"lr": 1}, "changed": {"learning_rate": [2, 1]}}
    spellings = [spelling for group in read_resource("yaml", "setting_aliases.yaml") for spelling in group]
    assert len(spellings) == len(set(spellings))


def test_a_change_in_every_layer_takes_one_line_and_so_do_added_layers():
    def layers(count, eps):
        own = {"class": "Block", "norm.class": "LayerNorm", "norm.eps": eps, "norm.weight.shape": [8]}
        return {f"model.blocks.{layer}.{key}": value for layer in range(count) for key, value in own.items()}

    assert in_words(diff(layers(12, 1e-5) | {"lr": 1}, layers(16, 1e-6) | {"learning_rate": 2})).splitlines() == [
        "Changed:",
        "  model.blocks.{0-11}.norm.eps: 1e-05 -> 1e-06",
        "  lr / learning_rate: 1 -> 2",
        "Only in the second:",
        '  model.blocks.{12-15}.class: "Block"',
    ]


def test_of_two_long_values_only_the_surroundings_of_the_change_are_printed():
    a, b = ("p" * 500 + middle + "s" * 500 for middle in "12")
    before, after = "..." + "p" * 60, "s" * 60 + "..."
    assert in_words(diff({"k": a}, {"k": b})) == f"Changed:\n  k: {before}1{after} -> {before}2{after}"


def test_what_is_printed_stays_text(capsys):
    Path("a.json").write_text(json.dumps({"k\x1b[2J\n": "\x9b31m\u202e\ud800"}))
    Path("b.sh").write_text("python t.py --x $'\\e]0;title\\a'")
    assert main(["diff", "a.json", "b.sh"]) == 1
    assert capsys.readouterr().out.replace("\n", "").isprintable()


# Joined here, so that no scanner takes this file for a leak.
SHAPED = ["hf_" + "aB3" * 11, "ghp_" + "Zx9" * 12, "sk-" + "proj-" + "q7" * 12, "AKIA" + "J2" * 8, "0a1b" * 10]


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_no_secret_in_a_script_or_config_is_printed(capsys, as_json):
    Path("a.sh").write_text(f"""
        export HF_TOKEN=leak01 WANDB_API_KEY="${{WANDB_API_KEY:-leak02}}" PGPASSWORD=leak03
        MY_SECRET=leak04; if [ -f a ]; then O="--password leak05"; fi
        python t.py --token leak06 --hf-token=leak07 --user $MY_SECRET key=leak08 $O --pass -leak09 \\
            --data s3://me:leak10@host/x --url 'https://host/x?a=1&access_token=leak11' \\
            --json '{{"apiKey": "leak12"}}' \\
            --from "$(fetch --token leak13 $MY_SECRET)" --as ${{AUTH_TOKEN:-leak14}} --shaped {" ".join(SHAPED)} \\
            --tokenizer-type kept1 --eos-token kept2 --max-tokens 4242 --input-key kept3 --revision {"c0de" * 10}
        """)
    Path("b.yaml").write_text("wandb: {api_key: leak15}\ncredentials: {user: leak16}\nargs: [--token, leak17, kept4]")
    assert main(["diff", "a.sh", "b.yaml", *as_json]) == 1
    printed = "".join(capsys.readouterr())
    assert [each for each in ["leak", *SHAPED] if each in printed] == []
    assert all(each in printed for each in ["kept1", "kept2", "kept3", "kept4", "4242", "c0de" * 10, "@host/x"])


def bomb(leaf, levels):
    return f"a0: &a0 {leaf}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(levels))


BAD = {
    "aliases.yaml": (bomb("x", 12), "more than 100000 values"),
    "long_aliases.yaml": (bomb("x" * 100_000, 4), "more than 8 MiB"),
    "long_key.json": (json.dumps({"k" * 500_000: dict.fromkeys(range(9000))}), "more than 8 MiB"),
    "deep.json": ('{"a":' * 100 + "1" + "}" * 100, "nested more than 20"),
    "deeper.json": ('{"a":' + "[" * 200_000, "nested more than 20"),
    "deep.yaml": ("a: " + "[" * 5000, "nested more than 20"),
    "deep.toml": ("a = " + "[" * 5000, "nested more than 20"),
    "dotted.toml": ("a." * 400_000 + "a = 1", "nested more than 20"),
    "many_dotted.toml": ("".join(f"k{n}{'.a' * 900} = 1\n" for n in range(500)), "nested more than 20"),
    "unquoted.toml": ("[model]\nname = llama", "line 2, column 8: not valid TOML"),
    "large.json": (" " * 2**21, "larger than 1 MiB"),
    "twice.yaml": ("a.b: 1\na: {b: 2}", '"a.b" is given twice'),
    "train.py": ("print(1)", "is not a shell script"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_quickly_with_its_cause(capsys, name):
    Path(name).write_text(BAD[name][0])
    started = time.process_time()
    assert main(["diff", name, name]) == 2
    assert time.process_time() - started < 3
    assert BAD[name][1] in capsys.readouterr().err


@pytest.mark.parametrize(("path", "cause"), [("nowhere.sh", "cannot be read"), (".", "is not a TrainerMon run")])
def test_a_wrong_path_exits_2(capsys, path, cause):
    assert main(["diff", path, path]) == 2
    assert cause in capsys.readouterr().err


def test_comparing_configs_loads_neither_torch_nor_tree_sitter():
    Path("a.json").write_text("{}")
    code = "import sys; from monitor.cli.main import main; main(['diff', 'a.json', 'a.json']); print(*sys.modules)"
    assert not {"torch", "tree_sitter"} & set(run_python([sys.executable, "-c", code]).stdout.split())
