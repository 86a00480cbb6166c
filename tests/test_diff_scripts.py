"""Launch scripts are read as bash would run them. bash itself, with stand-ins for the launchers, is the oracle."""

import json
import os
import random
import re
import shutil
import subprocess
import textwrap
import time
from pathlib import Path

import pytest

from monitor.cli.main import main
from monitor.setups.scripts import read_script
from monitor.setups.shell import commands
from monitor.setups.values import is_unresolved, typed

BASH = shutil.which("bash")
LAUNCHERS = "torchrun", "msrun", "deepspeed", "accelerate", "python", "python3"
STAND_IN = """#!/bin/sh
printf '%s\\0' "${0##*/}" "$@" >> "$RECORD"
printf 'A=%s\\0B=%s\\0\\1' "$A" "$B" >> "$RECORD"
"""
needs_bash = pytest.mark.skipif(BASH is None, reason="needs bash")


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    for name in LAUNCHERS:
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    (folder / "srun").write_text('#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nexec "$@"\n')
    (folder / "srun").chmod(0o755)
    return folder


def saved(script, name="launch.sh"):
    Path(name).write_text(textwrap.dedent(script).lstrip("\n"))
    return Path(name)


def setup_of(script):
    return read_script(saved(script)).setup


def started_by_bash(script, stand_ins, **variables):
    """Each launcher's words, and then the exported A and B."""
    (record := Path("record").absolute()).write_text("")
    environment = {"PATH": f"{stand_ins}{os.pathsep}{os.defpath}", "RECORD": str(record), "LC_ALL": "C.UTF-8"}
    result = subprocess.run(
        [BASH, saved(script)], env=environment | variables, capture_output=True, text=True, timeout=20
    )
    return [each.split("\0")[:-1] for each in record.read_text().split("\1")[:-1]], result.stderr.strip()


def started_by_reader(script):
    started, take_apart, of_start = [], commands.take_apart, commands.setup_of

    def note_words(fields, spend):
        note_words.last = fields
        return take_apart(fields, spend)

    def note_launch(start, state):
        words, exported = note_words.last, state.exported() | start.environment
        first = next(at for at, word in enumerate(words) if word in LAUNCHERS)
        started.append([*words[first:], *(f"{name}={exported.get(name, '')}" for name in "AB")])
        return of_start(start, state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(commands, "take_apart", note_words)
        patch.setattr(commands, "setup_of", note_launch)
        read_script(saved(script))
    return started


CASES = {
    "continuations_and_comments": r"""
        # torchrun old.py --lr 9
        torchrun --nproc_per_node=8 \
            train.py --la\
        yers 24 --tag a#b --shift -0.5 \
            --last 1 # --not-this 2
        """,
    "quoting": r"""
        N='two  words'; E=
        python t.py "$N" $N '$N' "a'b" 'a"b' a\ b "\$N \\ \a" $'x\ty\x41' "" $E "$E" x"$N"y $"hi" \$ $ "a$" é
        """,
    "defaults": r"""
        E=; S=set
        : ${LR:=3e-4} "${WD=0.1}"
        python t.py ${U:-1} ${U-2} ${E:-3} "${E-4}" ${S:-5} ${S:+6} "${E:+7}" ${U:-${V:-8}} ${U:-a b} "${U:-a b}" \
            ${U:-"c d"} ${1:-first} $LR $WD ${S:?missing} "${U:-'q'}" ${U:-'q'} "${U:-}"
        """,
    "editing": r"""
        P=/data/run.v1/model.tar.gz; N=Llama-7b
        python t.py ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P/a/X} ${P//a/X} ${P//\//_} ${P/#\/data/d} ${P/%gz/xz} ${#P} \
            ${P:6} ${P:6:3} ${P: -2} ${P:1:-3} ${N^^} ${N,,} ${N,} ${N//[0-9]/n} ${N//[^[:alpha:]]} \
            ${N/l*a/-} "${N%"7b"}"
        R=N; python t.py ${!R}
        """,
    "arrays": r"""
        M=(--layers 24   # depth
           --name "a b"
           # --old 1
        )
        M+=(--bf16); E=(); X=(a b c); X[1]=B; X[5]=f; unset 'X[0]'
        declare -A SIZE=([small]=1 [large]=2); SIZE[huge]=3; K=large
        torchrun t.py "${M[@]}" ${M[@]} "${M[*]}" "${E[@]}" ${#M[@]} ${M[1]} "${M[-1]}" $M "${M[@]:1:2}" "${X[@]}" \
            ${!X[@]} ${SIZE[$K]} ${SIZE[huge]} "p${M[@]}s" ${E[@]+"${E[@]}"} "${X[@]/#/-}"
        """,
    "option_strings": r"""
        OPTS="--a 1 \
              --b 2
              --c 'x y'"
        OPTS+=" --d"
        OPTS="$OPTS --e=-3"
        deepspeed --num_gpus 2 t.py $OPTS
        eval deepspeed t.py $OPTS
        """,
    "arithmetic": r"""
        G=8; N=2; i=0; declare -i K=G*2; K+=1; let "L = G + 1" M=3; ((Q = 5, Q++)); F=G+1
        python t.py $((G*N)) $(($G * $N - 1)) $((-7/2)) $((-7%3)) $((2**3**2)) $((1<<4|1)) $((G>4?1:0)) \
            $((0x10+010+2#11)) \
            $((i++)) $((++i)) $((i+=2)) $[G+1] $((10#08)) $K $L $M $Q $((F*2)) $(($F*2)) $((0&&1/0)) $((-2**2)) \
            $((9223372036854775807+1)) $(( (G+N) * 2 )) $((G - -1))
        """,
    "branches": r"""
        S=7B; T=2; O=
        if [ "$S" = 13B ]; then L=40; elif [[ $S == 7* && $T -gt 1 ]]; then L=32; else L=0; fi
        case $S in 1B|3B) H=1;; [5-9]B) H=2;& x) H=${H}3;; *) H=4;; esac
        [ -z "$O" ] && O=--empty || O=--full
        [ ! -n "$S" -o $T -le 1 ] || O="$O --or"
        if ! (( T > 5 )) then O+=" --small"; fi
        if [[ $S =~ ^[0-9]+B$ ]]; then O+=" --regex"; fi
        USE=true; if $USE; then O+=" --use"; fi
        test $T -ne 2 && exit 1
        if ! { true && false; } > /dev/null; then if ! false | false; then O+=" --not"; fi fi
        python t.py $L $H $O done if in ! { }
        """,
    "loops": r"""
        D=
        for i in {1..3} x{a,b} {08..10}; do [ $i = 2 ] && continue; D="$D $i"; done
        for ((i = 0; i < 9; i += 2)) do if ((i > 4)); then break; fi; D+=" c$i"; done
        n=2; while [ $n -gt 0 ]; do D+=" w$n"; n=$((n-1)); done < /dev/null
        until ((n == 2)); do ((n++)); done
        for a in 1 2; do for b in 1 2; do [ $b = 2 ] && continue 2; python t.py $a $b $n $D; done; done
        """,
    "functions": r"""
        X=outer
        unused()
        (
            case $1
            in
                (a) ;;
                b) python t.py
            esac
        )
        add() { local X=inner; O="$O --$1 ${2:-$X}"; return 0; O=never; }
        function launch
        {
            local n=$1; shift
            torchrun --nnodes $n t.py "$@" $# $X
        }
        O=; add a 1; add b; (X=sub); echo | X=piped
        launch 2 $O "c d"
        set -- p q; python t.py "$@" $2
        """,
    "environment": r"""
        A=1; python t.py
        export A; python t.py
        A=2 B=$A python t.py $A
        export A=3 B=$A; python t.py
        unset B; env A=4 python t.py
        set -a; B=5; set +a; python t.py
        """,
    "plumbing": r"""
        nohup python -u t.py --a 1 > log 2>&1 --b 2 &
        wait
        TIMEFORMAT=; time python t.py --c 3 2>&1 | tee -a log
        { python t.py --d 4; } >> log
        echo a | cat | cat > log
        case a in a) < log && python t.py --f 6;; esac
        cd . && python -m torch.distributed.run --nproc-per-node 2 t.py <<< text
        cat > note <<-EOF
        \tit's $(( 1 + 1 )) ) python no.py
        \tEOF
        exec python t.py --e 5
        python t.py --never
        """.replace("\\t", "\t"),
    "nested_shells": r"""
        export A=1 RANK=3; L="B=7 accelerate launch --machine_rank \$RANK"; C="t.py --name 'a b'"
        srun --wait=60 bash -c "$L $C" 2>&1
        bash -ec 'python t.py $1 $A' _ given
        CMD="msrun --worker_num=8 t.py --x \"y z\" &> log"; eval "$CMD"
        """,
    "reading": r"""
        IFS=, read -ra G <<< "0,1,,3"
        read -r -d '' O <<EOF
          --a ${#G[@]}
          --b ${G[3]}
        EOF
        OLD=$IFS; IFS=:; P=a:b::c; Q=($P); IFS=$OLD
        python t.py $O "${Q[@]}"
        """,
}


@needs_bash
@pytest.mark.parametrize("name", CASES)
def test_each_launcher_gets_the_words_that_bash_gives_it(name, stand_ins):
    expected, complaints = started_by_bash(CASES[name], stand_ins)
    assert expected
    assert not complaints
    assert started_by_reader(CASES[name]) == expected


#: `<rule>` stands for one of that rule's forms. The first form of each leads to an end.
GRAMMAR = {
    "name": ["A", "B", "C"],
    "text": ["1", "-2", "x", "--k=v", "--flag", "a.b/c.d", "1e-4", "é", "a,b", "%"],
    "operator": ["+", "-", "*", "<", "==", "&&", "||", "&", "|", "^"],
    "number": ["3", "0", "N", "$N", "${#L[@]}", "010", "(<number>)", "- <number> / 2", "!<number> % 5"]
    + ["<number> <operator> <number>"] * 4,
    "edit": ["", "#*.", "##*.", "%.*", "%%/*", "/./ ", "//-", ":1:2", "^^", ":-<word>", "-d e", ':+"d e"', ":+$B"],
    "expansion": ["${<name>}", "${<name><edit>}", "${<name><edit>}", "${L[@]}", "${L[*]}", "${L[1]}", "${L[@]:1}"]
    + ["$((<number>))"] * 2,
    "quoted": ["", "<text>", "<expansion>", "<quoted><quoted><quoted>", " ", "\\$", "#", "\\\n", "\\\\"],
    "word": ["<text>", "<expansion>", '"<quoted>"', '"<expansion>"', "<word><word>", "''", "\\ "],
    "words": ["", "<word>", "<word> <words>", "<word> \\\n  <words>", "<word>\t' $A \"' <words>", "{a,<text>}<word>"],
    "test": ['[ "$<name>" = "<text>" ]', "[[ -z $<name> ]]", '! [ -n "$<name>" ]', "[[ $<name> != <text>* ]]"]
    + ["((<number>))"] * 2,
    "simple": [
        "<name>=<word>", "<name>+=<word>", "export <name>=<word>", "L=(<words>)", "L+=(<words>)", "N=$((<number>))",
        "torchrun t.py <words>", "A=<text> python t.py <words> >/dev/null",
    ],
    "statement": [
        *["<simple>"] * 5,
        "if <test>; then <statement>; else <statement>\nfi",
        "<test> && { <statement>; true; } || <simple>",
        "true | true | <simple>\n<statement>",
        "for C in <words>; do <test> && continue; <statement>; done",
        "case $<name> in <text>|-*) <statement> ;; *) <statement>;; esac",
        "f() { local B=$1; <simple>; <test> && return; <simple>; }; f <words>",
        "( <statement> ) # done\n:",
    ],
}  # fmt: skip


def generated(form, chance, grammar=GRAMMAR, depth=0):
    def choose(rule):
        return generated(chance.choice(grammar[rule[1]][: None if depth < 7 else 1]), chance, grammar, depth + 1)

    return re.sub(r"<([a-z]+)>", choose, form)


@needs_bash
def test_generated_scripts_start_what_bash_starts(stand_ins):
    form = "A=a.b B= C='c d' N=5; L=(p 'q r')\n" + "<statement>\n" * 6 + 'python t.py "$A" $B "${L[@]}" $N <words>'
    for seed in range(300):
        script = generated(form, random.Random(seed))
        expected, complaints = started_by_bash(script, stand_ins)
        assert not complaints, script
        assert started_by_reader(script) == expected, script


@needs_bash
def test_what_a_generated_script_is_known_to_give_holds_whatever_its_caller_sets(stand_ins):
    grammar = GRAMMAR | {
        "test": [*GRAMMAR["test"], '[ "$U" = 1 ]', "((U > 1))", "[[ -z $U ]]"],
        "expansion": [*GRAMMAR["expansion"], "$U"],
        "statement": [*GRAMMAR["statement"], "for ((i = 0; i < U; i++)); do <simple>; <test> && break; <simple>; done"],
        "simple": GRAMMAR["simple"][:-2],
    }
    names = {"a": "x$A", "b": "x$B", "c": "x$C", "n": "$N", "count": "${#L[@]}", "second": "x${L[1]}"}
    last = " ".join(f'--{key}="{word}"' for key, word in names.items())
    form = "A=a.b B= C='c d' N=5; L=(p 'q r')\n" + "<statement>\n" * 3 + f"python t.py {last}"
    known = 0
    for seed in range(150):
        setup = setup_of(script := generated(form, random.Random(seed), grammar))
        claims = {key: setup[key] for key in names if not is_unresolved(setup[key])}
        known += len(claims)
        for value in ("", "1", "3"):
            ([words], _) = started_by_bash(script, stand_ins, U=value)
            given = {key[2:]: typed(text) for key, _, text in (word.partition("=") for word in words[2:-2])}
            assert claims.items() <= given.items(), f"U={value}\n{script}"
    assert 0.5 < known / (150 * len(names)) < 0.95


def test_options_become_keys_with_typed_values():
    script = """
        #!/bin/bash
        #SBATCH -N 2 --job-name="my job"  # nodes
        ##SBATCH --time=1
        export OMP_NUM_THREADS=8
        #SBATCH --too-late
        NCCL_DEBUG=INFO srun -l -c4 python -m torch.distributed.run --standalone --nproc-per-node 8 train.py cfg.yaml \\
            --num-layers 24 --lr 1 --lr=3e-4 --bf16 --shift -1 --low -.5 --betas 0.9 0.95 --step 007 --tf32 False \\
            --samples 1_000 --flags "-O2 -g" --set a=1 b=2 --name x +trainer.max_steps=5
        """
    assert setup_of(script) == {
        "launcher.command": "srun torchrun",
        "launcher.script": "train.py",
        "launcher.standalone": True,
        "launcher.nproc_per_node": 8,
        "launcher.label": True,
        "launcher.cpus_per_task": 4,
        "positional": ["cfg.yaml"],
        "num_layers": 24,
        "lr": 0.0003,
        "bf16": True,
        "shift": -1,
        "low": -0.5,
        "betas": [0.9, 0.95],
        "step": "007",
        "tf32": False,
        "samples": 1000,
        "flags": "-O2 -g",
        "set": ["a=1", "b=2"],
        "name": "x",
        "trainer.max_steps": 5,
        "env.OMP_NUM_THREADS": 8,
        "env.NCCL_DEBUG": "INFO",
        "sbatch.nodes": 2,
        "sbatch.job_name": "my job",
    }


@pytest.mark.parametrize(
    ("start", "command", "key", "value"),
    [
        ("msrun --worker_num=8 --join True t.py", "msrun", "worker_num", 8),
        ("deepspeed --force_multi -i localhost:0,1 t.py", "deepspeed", "include", "localhost:0,1"),
        ("accelerate launch --multi_gpu --num_processes 4 --new_switch t.py", "accelerate", "num_processes", 4),
        ("python3.11 -m accelerate.commands.launch --num_processes 4 t.py", "accelerate", "num_processes", 4),
        ("/opt/bin/python -um pkg.train", "python", "script", "pkg.train"),
        ("torchrun --nnodes 2 -m pkg.train", "torchrun", "script", "pkg.train"),
        ("torchrun --no-python bash -c 'python t.py --lr 2' #", "torchrun python", "no_python", True),
        ("mpirun -np 4 -x A -x B --mca btl tcp python t.py", "mpirun python", "x", ["A", "B"]),
        ("singularity exec --nv a.sif torchrun t.py", "singularity torchrun", "singularity", ["exec", "--nv", "a.sif"]),
        ("$PYTHON -u t.py", "<unresolved: $PYTHON>", "unbuffered", True),
        ("torchrun $DISTRIBUTED t.py", "torchrun", "unresolved", ["<unresolved: $DISTRIBUTED>"]),
        ("ssh node1 'cd /x; python t.py --lr 2' #", "ssh python", "ssh", ["node1"]),
        ("sbatch <<EOF\n#SBATCH -N 3\npython t.py --lr 2\nEOF\n#", "sbatch python", "nodes", 3),
        ("swift sft --backend deepspeed --model m", None, "script", "swift"),
        ("swift sft --backend deepspeed -m a", None, "script", "swift"),
        ("J=$(sbatch --job-name=${0##*/} -N 2 job.slurm --lr 2) #", "sbatch", "nodes", 2),
        ("swift sft --output_dir out/deepspeed --task tune", None, "script", "swift"),
        ("conda run --no-capture-output torchrun --nnodes 2 t.py", "conda torchrun", "nnodes", 2),
        ("conda run --no-capture-output tune run --nnodes 2 lora", "conda tune", "script", "lora"),
        ("conda run --no-capture-output /bin/torchrun -m pkg.train", "conda torchrun", "script", "pkg.train"),
        ('NEXT=$(sbatch -N 2 -t 60 "$DIR/$0"); python t.py', "python", "script", "t.py"),
        ("NEXT=$(sbatch --parsable -N 2 -t 60 $0); python t.py", "python", "script", "t.py"),
        ("bash -eou pipefail -c 'python t.py --lr 2' #", "python", "script", "t.py"),
        ("sbatch --wrap 'python t.py --lr 2 --plugin a.py' #", "sbatch python", "script", "t.py"),
        ("sbatch --wait -pgpu job.slurm", "sbatch", "partition", "gpu"),
        ("J=$(sbatch --parsable -N 4 job.sh --lr 2) #", "sbatch", "nodes", 4),
        ("deepspeed --venv_script env.sh --num_gpus 8 t.py", "deepspeed", "num_gpus", 8),
        ("srun --task-prolog first.sh -N 2 python t.py", "srun python", "nodes", 2),
        ("uv run --python python3.11 t.py", "uv", "python", "python3.11"),
        ("mpirun -env A 1 -genv B=2 deepspeed t.py", "mpirun deepspeed", "env", ["A 1"]),
    ],
)
def test_a_launchers_options_are_told_from_the_programs(start, command, key, value):
    setup = setup_of(f"{start} --lr 2")
    assert (setup["launcher.command"], setup[f"launcher.{key}"], setup["lr"]) == (command, value, 2)


@pytest.mark.parametrize(
    ("before", "word", "shown"),
    [
        ("", "$(nproc)", "<unresolved: $(nproc)>"),
        ("N=3", "`expr $N + 1`", "<unresolved: $(expr 3 + 1)>"),
        ("", "$DATA/train", "<unresolved: $DATA>/train"),
        ("", "~/x", "<unresolved: $HOME>/x"),
        ("", "$1", "<unresolved: $1>"),
        ("", "data/*.json", "<unresolved: files matching data/*.json>"),
        ("G=8", "$((G * NODES))", "<unresolved: $((8 * ${NODES}))>"),
        ("", "${HOME:-/x}", "<unresolved: $HOME if $HOME is set, else /x>"),
        ("#SBATCH -N 2", "${SLURM_NNODES:-1}", "<unresolved: $SLURM_NNODES if $SLURM_NNODES is set, else 1>"),
        ("X=8; if [ -f a ]; then X=4; fi", "$X", "<unresolved: 4 if [ -f a ], else 8>"),
        ("X=8; grep -q a b || X=4", "$X", "<unresolved: 8 if grep -q a b, else 4>"),
        ("case $1 in a) X=1;; *) X=2;; esac", "$X", "<unresolved: 1 if $1 matches a, else 2>"),
        ("f() { X=1; [ -d a ] && return; X=2; }; f", "$X", "<unresolved: 1 if [ -d a ], else 2>"),
        ("X=1; source site.sh", "$X", "<unresolved: 1 if site.sh leaves it, else $X>"),
        (". site.sh", "${X:-1}", "<unresolved: $X if $X is set, else 1>"),
        ("X=1; read X < file", "$X", "<unresolved: $X read from input>"),
        ("X=1; source venv/bin/activate", "$X${Y:-2}", 12),
        ("X=1; if [ $# -lt 2 ]; then X=2; exit 1; fi", "$X", 1),
        ("check() { [ -f a ] && return; exit 1; }; X=1; check", "$X", 1),
        ("if [ -f a ]; then X=1; else X=1; fi", "$X", 1),
        ('X=${1:-}; Y=${Y:-2}; [ -n "$X" ] || exit 1', "$X/$Y", "<unresolved: $1>/2"),
        ('main() { X=${1:-5}; }; main "$@"', "$X", 5),
        ("X=1; export DEVICE_$RANK=1", "$X", 1),
        ("X=1; source profile_7b.env", "$X", "<unresolved: 1 if profile_7b.env leaves it, else $X>"),
        ("T=$(mktemp); X=$(mktemp -d)", "$X", "<unresolved: $(mktemp -d)>"),
        ("set -eou pipefail", "${1:-5}", 5),
        ("", "`# a remark`", True),
        ("X=1; source mamba_8b.sh", "$X", "<unresolved: 1 if mamba_8b.sh leaves it, else $X>"),
        ('X=1; eval "$(micromamba shell hook)"', "$X", 1),
        ("X=1; export $(cat .env)", "$X", "<unresolved: 1 if export $(cat .env) leaves it, else $X>"),
        ("if [ -f a ]; then f() { X=1; }; else f() { X=2; }; fi; f", "$X", "<unresolved: 2 if not [ -f a ], else 1>"),
    ],
)
def test_what_only_running_could_tell_is_unresolved_and_the_rest_is_known(before, word, shown):
    setup = setup_of(f"{before}\npython t.py --x {word} --known 1")
    assert (setup["x"], setup["known"]) == (shown, 1)


@pytest.mark.parametrize(
    "loop",
    [
        'while [[ $# -gt 0 ]]; do case $1 in --x) X="$2"; shift 2;; *) shift;; esac; done',
        "while getopts x: flag; do case $flag in x) X=$OPTARG;; esac; done",
        'while true; do case "$1" in -x) X=2; shift;; *) break;; esac; done',
        "n=0; for f in *.txt; do if [ $n = 1 ]; then X=2; fi; n=1; done",
        "for i in 1 2; do [ -f $i ] && break; X=2; done",
    ],
)
def test_a_loop_of_unknown_length_leaves_unresolved_what_any_pass_could_change(loop):
    setup = setup_of(f"X=1; Y=1\n{loop}\npython t.py --x $X --y $Y")
    assert str(setup["x"]).startswith("<unresolved: ")
    assert setup["y"] == 1


@pytest.mark.parametrize(
    "script",
    [
        'O="--a 1 --b 2"; if [ -f c ]; then O="$O --b=3 --load c"; fi; python t.py $O --z "$@"',
        'O=(--a 1 --b 2); [ -f c ] && O+=(--b=3 --load c); python t.py "${O[@]}" --z "$@"',
        'O="t.py --a 1 --b 2"; if [ -f c ]; then O+=" --b=3 --load c"; fi; eval "python $O --z" "$@"',
    ],
)
def test_options_added_in_an_unknown_branch_leave_the_others_known(script):
    assert {key: value for key, value in setup_of(script).items() if "launcher" not in key} == {
        "a": 1,
        "b": "<unresolved: 3 if [ -f c ], else 2>",
        "load": "<unresolved: c if [ -f c ]>",
        "z": True,
        "unresolved": ["<unresolved: $@>"],
    }


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            'C="torchrun --nnodes 8 t.py"; if [ -f c ]; then C="$C resume=true"; fi; $C',
            {"launcher.nnodes": 8, "resume": "<unresolved: true if [ -f c ]>"},
        ),
        (
            'A=(--config-name a); if [ -f c ]; then A+=(run.resume=1); fi; python t.py "${A[@]}"',
            {"config_name": "a", "run.resume": "<unresolved: 1 if [ -f c ]>"},
        ),
        (
            'if [ -f c ]; then C="torchrun --nnodes 8 a.py"; else C="torchrun --nnodes 8 b.py"; fi; $C --x 1',
            {"launcher.script": "<unresolved: a.py if [ -f c ], else b.py>", "x": 1},
        ),
        ('C="python t.py --a 1"; if [ -f c ]; then C="$C | tee log"; fi; eval $C --b 2', {"b": 2}),
        ('C="cd /w && python t.py --a 1"; if [ -f c ]; then C="$C --load c"; fi; eval $C', {"a": 1}),
        (
            'if [ -f c ]; then C="python t.py --a 1 | tee f"; else C="python t.py --b 2 | tee f"; fi; eval $C',
            {"a": "<unresolved: 1 if [ -f c ]>", "b": "<unresolved: 2 if not [ -f c ]>"},
        ),
        (
            'if [ -f c ]; then C="cd a && python t.py --a 1 --b 2"; else C="cd b && python t.py --a 1"; fi; eval $C',
            {"a": 1, "b": "<unresolved: 2 if [ -f c ]>"},
        ),
        (
            'A="--a 1"; if [ -f c ]; then A="$A RESUME=1"; fi; python t.py $A',
            {"a": 1, "RESUME": "<unresolved: 1 if [ -f c ]>"},
        ),
        (
            'if [ -f c ]; then C="cd a && python t.py --a 1 --b 2"; else C="python t.py --a 2 --b 2"; fi; eval $C',
            {"b": 2},
        ),
        ('A=(--prompt "> hi" --a 1); if [ -f c ]; then A+=(--load c); fi; python t.py "${A[@]}"', {"a": 1}),
    ],
)
def test_what_follows_an_option_in_an_unknown_branch_is_not_taken_for_its_value(script, expected):
    setup = setup_of(script)
    assert {key: setup.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("PATH=/env/bin; python t.py", {"env.A": 1, "env.PATH": "/env/bin"}),
        ("echo me:Tr0ub4dor > c.json; B=c.json python t.py", {"env.A": 1, "env.B": "c.json"}),
        (
            "printf '[a]\\nlr = 1' > c.toml; B=c.toml python t.py",
            {"env.A": 1, "env.B": "c.toml", "env.B.text": "[a] lr = 1"},
        ),
        ("echo me Tr0ub4dor > c.json; B=c.json python t.py", {"env.A": 1, "env.B": "c.json"}),
        (
            "echo '[0.3, 0.7]' > c.json; B=c.json python t.py",
            {"env.A": 1, "env.B": "c.json", "env.B.text": "[0.3, 0.7]"},
        ),
        ("echo 'db 443 me Tr0ub4dor' > c.json; B=c.json python t.py", {"env.A": 1, "env.B": "c.json"}),
        ("SAS_PART=Tr0ub4dorXk29abc python t.py", {"env.A": 1, "env.SAS_PART": "<secret>"}),
        ("env -u A B=2 python t.py", {"env.B": 2}),
        ("ssh node 'B=2 python t.py'", {"env.B": 2}),
        ("echo 'lr: 1' > c.json; B=c.json python t.py", {"env.A": 1, "env.B": "c.json", "env.B.lr": 1}),
    ],
)
def test_a_program_has_the_environment_that_reaches_it(start, expected):
    assert {key: each for key, each in setup_of(f"export A=1; {start}").items() if "env." in key} == expected


@pytest.mark.parametrize(
    ("script", "note"),
    [
        ("python t.py lr=1 \\\n  # wd=1 \\\n  size=4", "from line 3 on"),
        ("python t.py \\\n  # wd=1 \\\n  a.x=1 a.y=1 a.z=1 a.w=1", "from line 3 on"),
        ("echo 'lr: 1' > conf/c.yaml; python t.py --config-path conf --config-name c", "conf/c.yaml"),
        ("python a.py; echo 'lr: 1' > c.yaml; chmod a+r c.yaml; python t.py --config-name c --a --b --c", "c.yaml"),
        ("python t.py; tmux new -d 'torchrun u.py --lr 1'", "tmux"),
    ],
)
def test_what_is_left_out_has_a_note(script, note):
    reading = read_script(saved(script))
    assert reading.setup["launcher.script"] == "t.py"
    assert [note in each for each in reading.notes] == [True]


def test_launches_on_both_sides_of_an_unknown_branch_are_one_and_a_lone_one_has_its_condition():
    both = setup_of("if [ -f a ]; then python t.py --lr 1 --n 3; else python t.py --lr 2 --n 3; fi")
    assert (both["lr"], both["n"]) == ("<unresolved: 1 if [ -f a ], else 2>", 3)
    lone = setup_of("for s in 1; do [ -d out ] && continue; python t.py; done")
    assert lone["launcher.only_if"] == "<unresolved: not [ -d out ]>"


def test_preparation_is_not_the_main_command_and_a_written_config_is_read():
    setup = setup_of("""
        pip install --upgrade --quiet --no-deps torch
        python -c 'import torch'
        python prepare.py --split train
        STAGE=2
        cat <<EOT > ds.json
        {"zero_optimization": {"stage": $STAGE}, "train_batch_size": $BATCH}
        EOT
        while true; do deepspeed t.py --lr 1 --deepspeed_config ./ds.json; sleep 5; done
        """)
    assert (setup["lr"], setup["command2.split"], setup["deepspeed_config.zero_optimization.stage"]) == (1, "train", 2)
    assert setup["deepspeed_config.train_batch_size"] == "<unresolved: $BATCH>"
    assert not any(key.startswith("command3") for key in setup)


WRITTEN = {
    "cat > a.yaml <<EOF\nlr: $LR\nEOF\nllamafactory-cli train a.yaml": {"positional.lr": 3},
    "cat <<EOF | tee c.json\nlr: $LR\nEOF": {"config.lr": 3},
    '(echo "lr: $LR" > c.json)': {"config.lr": 3},
    'echo "lr: $LR" > b.json; cp b.json c.json; echo "wd: 0" >> c.json': {"config.lr": 3, "config.wd": 0},
    'sed "s/LR/$LR/" t.json | sed s/A/1/ > c.json': {"config.edited_by": "sed s/LR/3/ t.json; sed s/A/1/"},
    "sed s/LR/$LR/ < t.json > c.json": {"config.edited_by": "cat t.json; sed s/LR/3/"},
    "cp t.json c.json; sed -i s/LR/$LR/ c.json": {"config.edited_by": "cp t.json c.json; sed -i s/LR/3/ c.json"},
    "while true; do sed -i s/a/b/ c.json; python t.py --config c.json; done": {
        "config.edited_by": "sed -i s/a/b/ c.json"
    },
    'echo "lr: $LR" > c.json; cp c.json c.json.orig; jq .a=1 c.json.orig > c.json': {
        "config.lr": 3,
        "config.edited_by": "jq .a=1 c.json.orig",
    },
    'echo "lr: $LR" > c.json; (cd other; echo "lr: 0" > c.json)': {"config.lr": 3},
    'echo "lr: $LR" > c.json; mkdir src; cd src; python t.py --config ../c.json': {"config.lr": 3},
    "if [ -f x ]; then sed -i 1d c.json; fi": {
        "config.edited_by": "<unresolved: sed -i 1d c.json if [ -f x ], else nothing>"
    },
    "echo Tr0ub4dor | curl -u me:Tr0ub4dor host > c.json": {"config.edited_by": "curl"},
    "jq --arg password Tr0ub4dor . t.json | sed /api_key/s/X/Tr0ub4dor/ > c.json": {
        "config.edited_by": "jq --arg <secret> <secret> . t.json; sed <secret>"
    },
    "echo > run; for i in {1..200}; do echo $i | tee -a run; python t.py --log run; done": {},
    'echo "lr: $LR" > c.json; ROOT=$(pwd); cd apex; cd $ROOT': {"config.lr": 3},
    'echo "lr: $LR" > c.json; perl -pe s/a/b/ c.json > c.tmp; mv c.tmp c.json': {
        "config.lr": 3,
        "config.edited_by": "perl -pe s/a/b/ c.json",
    },
    "echo Tr0ub4dor > .vault; gpg --passphrase-file .vault -d c.gpg > c.json": {"config.edited_by": "gpg"},
    "cp t.json out; date >> log; python t.py --output out --log log": {},
    "python make.py --lr $LR --a --b > c.json": {},
    'echo "wd: 1" > c.json; rm -f c.json; cat >> c.json <<EOF\nlr: $LR\nEOF': {"config.lr": 3},
    '{ echo "lr: $LR"; echo writing >&2; } > c.json': {"config.lr": 3},
    "{ printf 'lr: %d\\nkey: ' $LR; printf %s Tr0ub4dor; } > c.json": {"config.lr": 3, "config.key": "<secret>"},
    "printf 'login %s\\npassword %s' me Tr0ub4dor > c.json": {"config.text": "<secret>"},
    "echo -e '# needs HF_TOKEN set\\n[a]\\nmode = first pass' > c.json": {"config.text": "[a] mode = first pass"},
    "echo -e '# credentials\\n[mlflow]\\nme = Tr0ub4dor' > c.json": {"config.text": "<secret>"},
    "echo -e 'login\\nme\\npassword\\nTr0ub4dor' > c.json": {"config.text": "<secret>"},
    "printf -- '--- \\nlr: %s' $LR > c.json": {"config.lr": 3},
    "echo -e '[credentials]\\nmlflow = Tr0ub4dor' > c.json": {"config.text": "<secret>"},
    'A=$(ls $(mktemp)); B=$(ls $(mktemp)); echo "lr: 3" > $A; echo > $B; python t.py --config $A': {"config.lr": 3},
    "printf 'lr: %5s\\nkey: %s' $LR Tr0ub4dor > c.json": {"config.edited_by": "printf <secret>"},
    "printf '%s: %s\\n' lr $LR hf_token Tr0ub4dor > c.json": {"config.lr": 3, "config.hf_token": "<secret>"},
    "echo 'password: CHANGEME' > c.json; perl -pi -e 's{CHANGEME} {Tr0ub4dor}' c.json": {
        "config.password": "<secret>",
        "config.edited_by": "perl -pi -e s{<secret>} {<secret>} c.json",
    },
    'echo "lr: $LR" >> c.json': {"config.lr": 3},
    '{ echo -e "lr: $LR\\nwd: 0"; echo a > b; mkdir d; } > c.json; echo "z: 1"': {"config.lr": 3, "config.wd": 0},
    'echo "lr: 1" > c.json; for k in a; do echo -n "$k: "; echo $LR; done >> c.json': {"config.lr": 1, "config.a": 3},
    'echo "lr: $LR" > d.json; echo "inner: d.json" > c.json': {"config.inner": "d.json", "config.inner.lr": 3},
    'A=$(mktemp); B=$(mktemp); echo "lr: $LR" > $A; echo "lr: 0" > $B; python t.py --config $A': {"config.lr": 3},
    "yq -i .lr=$LR c.json; perl -pi -e s/a/b/ c.json": {
        "config.edited_by": "yq -i .lr=3 c.json; perl -pi -e s/a/b/ c.json"
    },
}


@pytest.mark.parametrize(("lines", "expected"), WRITTEN.items())
def test_a_file_that_the_script_makes_is_compared_where_it_is_passed(lines, expected):
    setup = setup_of(
        f"LR=3\n{lines}" + "\npython t.py --config c.json --a --b" * ("t.py" not in lines and "-cli" not in lines)
    )
    of_files = r"(command2\.)?(config|positional|output|log)\."
    assert {key: value for key, value in setup.items() if re.match(of_files, key)} == expected


@needs_bash
@pytest.mark.parametrize("arguments", [r"'[%s %d]\n' a 1 b 2", r"'[%s|%s]' 'a\n%s' b c", r"'[a\tb]' c", "'[%s]'"])
def test_printf_writes_what_it_does_in_bash(arguments):
    printed = subprocess.run([BASH, "-c", f"printf {arguments}"], capture_output=True, text=True, check=True).stdout
    setup = setup_of(f"printf {arguments} > c.txt; python t.py --config c.txt")
    assert setup["config.text"] == " ".join(printed.split())


def test_a_script_that_is_piped_to_sbatch_is_followed():
    setup = setup_of("N=2\ncat <<EOF | sbatch\n#!/bin/bash\n#SBATCH -N $N\nsrun python t.py --lr 1\nEOF")
    assert (setup["launcher.nodes"], setup["lr"]) == (2, 1)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            "module purge; module load cuda/12.4; conda activate new",
            {"software": "module load cuda/12.4; conda activate new"},
        ),
        ("conda env list; module list; cd apex; cd ..; pushd /tmp; popd; cd /tmp; cd -; (cd x)", {}),
        ("pushd a; cd b; pushd c; popd; popd", {}),
        ("conda activate a; conda activate b; conda activate a", {"software": "conda activate b; conda activate a"}),
        ("cd /code; cd v2", {"directory": "/code/v2"}),
        ("for i in 1 2; do cd $WORK; done", {"directory": "<unresolved: $WORK>"}),
        ("cd $WORK/a/../..", {"directory": "<unresolved: $WORK>/.."}),
        ("if [ -d v2 ]; then cd v2; fi", {"directory": "<unresolved: v2 if [ -d v2 ], else nothing>"}),
        ('python() { /envs/new/bin/python3 "$@"; }', {"binaries": "/envs/new/bin"}),
    ],
)
def test_the_software_and_the_folder_are_settings(lines, expected):
    setup = setup_of(f"{lines}\npython t.py")
    assert {
        key: setup[f"launcher.{key}"] for key in ("software", "directory", "binaries") if f"launcher.{key}" in setup
    } == expected


def test_nothing_is_run():
    setup_of("touch a; X=$(touch b); `touch c`; eval 'touch d'; bash -c 'touch e'; echo > f; python t.py $X <(touch g)")
    assert [path.name for path in Path().iterdir()] == ["launch.sh"]


@pytest.mark.parametrize(("gap", "cause"), [("\\ \n", "Line 1 has a space"), ("\\\n# --old \\\n", "from line 3 on")])
def test_notes_name_defaults_lost_options_and_what_is_alike_but_unresolved(capsys, gap, cause):
    saved(f"python t.py --lr ${{LR:-1}} --n $(nproc) {gap}  --lost 1")
    assert main(["diff", "launch.sh", "launch.sh"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert ['"$LR"' in lines[1], cause in lines[2], '"n"' in lines[3], len(lines)] == [True, True, True, 4]


def test_a_script_saved_on_windows_reads_the_same():
    clean = '#SBATCH -N 2\n\nO="--a 1 \\\n --b 2"\nif true; then\n  python t.py $O \\\n --c 3\nfi\n'
    Path("WINDOWS.SH").write_bytes(b"\xef\xbb\xbf" + f"{clean}\n\n".replace("\n", "\r\n").encode())
    assert read_script(Path("WINDOWS.SH")).setup == setup_of(clean)
    assert setup_of(clean)["c"] == 3


REFUSED = {
    "large": ("#" * 2**21, "larger than 1 MiB"),
    "deep_branches": ("if true; then " * 5000 + ":" + "; fi" * 5000, "nested more than"),
    "deep_substitutions": ("X=" + "$(a " * 5000 + ")" * 5000, "nested more than"),
    "deep_defaults": ("X=" + "${A:-" * 5000 + "}" * 5000, "nested more than"),
    "deep_arithmetic": ("X=$((" + "(" * 5000 + "1" + ")" * 5000 + "))", "nested more than"),
    "recursion": ("f() { f; }; f", "nested more than"),
    "eval_of_itself": ("X='eval $X'; eval $X", "nested more than"),
    "doubling_text": ("X=ab\n" + "X=$X$X\n" * 60, "more than 1 MiB"),
    "doubling_array": ("X=(a)\n" + 'X=("${X[@]}" "${X[@]}")\n' * 60, "too many steps"),
    "doubling_calls": (
        "f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(30)) + "f30",
        "steps",
    ),
    "braces": ("python t.py " + "{a,b}" * 60, "too many steps"),
    "range": ("python t.py {1..99999999999}", "too many steps"),
    "endless": ("i=0; while true; do i=$((i+1)); done", "too many steps"),
    "open_quote": ('\npython t.py "a', "line 2: not valid bash: a quote is never closed"),
    "open_branch": ("if true; then\npython t.py", "not valid bash"),
    "stray_keyword": ("A=1\nB=2\nif true; then A=2; fi )\nC=1", "line 3: not valid bash"),
    "binary": ("\0\1\2", "not UTF-8 text"),
    "prose": ("Read me first.", "Is it a launch script?"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_script_that_cannot_be_followed_is_refused_quickly(name, capsys):
    script, cause = REFUSED[name]
    Path("bad.sh").write_text(script)
    started = time.process_time()
    assert main(["diff", "bad.sh", "bad.sh"]) == 2
    assert time.process_time() - started < 5
    assert cause in capsys.readouterr().err


def test_a_script_of_thousands_of_lines_is_within_the_limits(capsys):
    lines = [f'V{n}=$(({n} * 2)); if [ $V{n} -ge 0 ]; then O+=(--option-{n} "$V{n}"); fi' for n in range(3000)]
    for name, last in (("a.sh", 1), ("b.sh", 2)):
        saved("\n".join([*lines, f'python t.py "${{O[@]}}" --option-7 {last}']), name)
    assert main(["diff", "a.sh", "b.sh", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == {"added": {}, "removed": {}, "changed": {"option_7": [1, 2]}}


@pytest.mark.parametrize("launcher", ["monitor run", "accelerate.commands.accelerate_cli launch"])
def test_a_launchers_main_module_is_followed_by_its_subcommand(launcher):
    setup = setup_of(f"python -m {launcher} train.py --lr 1")
    assert (setup["launcher.script"], setup["lr"]) == ("train.py", 1)


def test_a_config_that_is_only_named_is_said_not_to_be_compared():
    script = (
        "echo '{\"a\": 1}' >own.json\npython t.py a.yaml --router_config ds.json --config own.json --save_config v.json"
    )
    (note,) = read_script(saved(script)).notes
    assert "not opened" in note and set(re.findall('"(.*?)"', note)) == {"a.yaml", "ds.json"}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--config base.yaml --lr 1 --config big.yaml --lr 2", {"config": ["base.yaml", "big.yaml"], "lr": 2}),
        ("--gin_param a.lr=1 --gin_param=a.steps=2", {"gin_param": ["a.lr=1", "a.steps=2"]}),
        ("-o lr=1 -o wd=2", {"o": ["lr=1", "wd=2"]}),
        ("--callbacks+=Stop --callbacks+=Log", {"callbacks+": ["Stop", "Log"]}),
        ("--multirun lr=1 model=a", {"multirun": True, "lr": 1, "model": "a"}),
        ("-m lr=1 --run first", {"m": True, "lr": 1, "run": "first"}),
        ("--initializer_token toy", {"initializer_token": "toy"}),
    ],
)
def test_options_that_add_up_or_take_no_value(words, expected):
    setup = setup_of(f"python train.py {words}")
    assert {key: value for key, value in setup.items() if not key.startswith("launcher.")} == expected


def test_notes_name_a_config_that_is_edited_in_place_and_no_command_as_a_file():
    (note,) = read_script(saved("sed -i s/1/2/ conf/config.yaml; python train.py a=1")).notes
    assert "given to no program" in note and '"conf/config.yaml"' in note
    assert read_script(saved("cp zero2.json ds.json; deepspeed train.py --deepspeed ds.json")).notes == ()
