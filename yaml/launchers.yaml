# How `trainermon diff` takes the commands of a launch script apart.

# A launcher's own options come first, and then what it starts. An option takes one value, unless it is listed:
#   switches: take none.   pairs: take two.   repeats: may be given several times.
#   values: take the next word even if it looks like a program.   attaches: `-pgpu` is `-p gpu`.
#   short: the long name of each letter.   modules: what stands for the launcher after `python -m`.
#   subcommand: the one that starts a program.   groups: the words that may come before it.
launchers:
  python:
    switches: [b, B, d, E, i, I, O, OO, P, q, s, S, unbuffered, v, module]
    repeats: [W, X]
    short: {u: unbuffered, m: module}
  torchrun:
    modules: [torch.distributed.run, torch.distributed.launch]
    switches: [standalone, module, no_python, run_path, use_env, virtual_local_rank]
    short: {m: module, r: redirects, t: tee}
  msrun: {}
  deepspeed:
    modules: [deepspeed.launcher.runner, deepspeed.launcher.launch]
    switches: [
      module, no_python, no_local_rank, no_ssh, no_ssh_check, force_multi, save_pid, elastic_training,
      bind_cores_to_rank, quiet,
    ]
    values: [venv_script]
    short: {H: hostfile, i: include, e: exclude, q: quiet}
  accelerate:
    subcommand: launch
    modules: [accelerate.commands.launch, accelerate.commands.accelerate_cli]
    switches: [
      cpu, multi_gpu, tpu, ipex, use_deepspeed, use_fsdp, use_megatron_lm, use_parallelism_config, use_xpu, module,
      no_python, debug, quiet, same_network, enable_cpu_affinity, dynamo_use_dynamic, dynamo_use_fullgraph,
      dynamo_use_regional_compilation, downcast_bf16, tpu_cluster, no_tpu_cluster, tpu_use_sudo,
    ]
    short: {m: module, q: quiet, r: redirects, t: tee}
  srun: &slurm
    switches: [
      label, unbuffered, verbose, quiet, exclusive, overlap, exact, overcommit, oversubscribe, kill_on_bad_exit, no_kill,
      pty, preserve_env, contiguous, requeue, no_requeue, hold, parsable, spread_job, multi_prog, wait_all_nodes,
      no_container_mount_home, container_mount_home, container_remap_root, no_container_remap_root, container_writable,
      container_readonly, container_entrypoint, no_container_entrypoint,
    ]
    values: [wrap, job_name, prolog, epilog, task_prolog, task_epilog]
    attaches: true
    short: {
      A: account, a: array, C: constraint, c: cpus_per_task, D: chdir, d: dependency, e: error, G: gpus, J: job_name,
      K: kill_on_bad_exit, k: no_kill, l: label, m: distribution, N: nodes, n: ntasks, O: overcommit, o: output,
      p: partition, Q: quiet, q: qos, s: oversubscribe, t: time, u: unbuffered, v: verbose, W: wait, w: nodelist,
      x: exclude,
    }
  sbatch: *slurm
  mpirun: &mpi
    switches: [allow_run_as_root, oversubscribe, tag_output, report_bindings, display_map, l, v]
    pairs: [mca, gmca, genv, env]
    repeats: [x, mca, gmca, genv, env]
    short: {n: np, H: host}
  mpiexec: *mpi
  uv:
    subcommand: run
    groups: [tool]
    switches: [
      no_sync, frozen, locked, active, isolated, no_project, offline, no_dev, all_extras, all_groups, exact, no_cache,
      quiet, verbose, module, script,
    ]
    values: [python]
    repeats: [with, extra, group]
    short: {m: module, p: python, q: quiet, v: verbose, n: no_cache, s: script, w: with}
  trainermon:
    subcommand: run
    modules: [monitor]
    switches: [module]
    short: {c: config, o: output_dir, m: module}
  tune:
    subcommand: run
    switches: [standalone]

# Commands that train, however few options they are given.
trainers: [axolotl, llamafactory-cli, trl, swift, litgpt, xtuner, yolo, fairseq-train, fairseq-hydra-train, composer]

# Commands that only run the rest of their line.
transparent: [nohup, exec, time, command, builtin, env, setsid]
shells: [bash, sh, dash, zsh]

# Commands that start no training, whatever their words. A script is read as if these succeed.
preparing: [
  apt, apt-get, cat, cd, chmod, clear, cp, date, echo, hostname, huggingface-cli, ln, ls, mkdir, ml, module, mv, pip,
  pip3, popd, printenv, printf, pushd, pwd, rm, shopt, sleep, spack, tee, touch, trap, ulimit, umask, wait, wandb,
]
# These start none either, but only running tells whether they succeed.
asking: [
  awk, aws, cmake, curl, dd, find, git, grep, gsutil, hash, hf, kill, killall, make, nvidia-smi, pgrep, pkill, ps, pytest,
  rsync, ruff, scontrol, sed, sysctl, tar, type, wget, which,
]
# These run a text in a terminal of their own, which is not followed.
terminals: [tmux, screen]
# What these make of a file is compared by their arguments. Of any other command, only the name is.
text_filters: [awk, cat, cut, envsubst, grep, head, jq, perl, printf, sed, sort, tail, tr, yq]
# How the commands begin that choose the software which a program runs on.
choosing_software: [
  conda activate, mamba activate, micromamba activate, module load, module add, module swap, ml, spack load,
  spack env activate, conda deactivate, module unload, module switch,
]

# A regex for the sourced files that only prepare an environment. Any other may change the script's variables.
environment_files: 'activate|conda|(micro|init_)mamba|mamba(\.sh| shell|forge)|bashrc|profile\b|\.\w*profile|modules?\b|lmod|spack|set_?env|setvars'
# A regex for the variables that are always set, so that `${NAME:-default}` does not give the default.
always_set: 'HOME|PATH|PWD|USER|LOGNAME|SHELL|HOSTNAME|E?UID|PPID|RANDOM|SECONDS|LINENO|OSTYPE|FUNCNAME|PIPESTATUS|BASH.*'
