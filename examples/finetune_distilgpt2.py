"""Fine-tunes pretrained distilgpt2 on Python's own reference manual, under the monitor.

    pip install ".[examples]"
    python examples/finetune_distilgpt2.py
    trainermon serve runs/distilgpt2      # in a second terminal

The model comes from huggingface.co (350 MB, once). The text ships with Python.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from monitor import TrainerMon, open_run

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 under the monitor.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--output-dir", default="runs/distilgpt2")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, args.context, args.context).to(device)
    held_out, windows = windows[: args.batch], windows[args.batch :]
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    mon = TrainerMon(output_dir=args.output_dir).monitor(model, optimizer)  # the one line

    for step in range(args.steps):
        batch = windows[torch.randint(len(windows), (args.batch,))]
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == args.steps - 1:
            with torch.no_grad():
                val_loss = model.eval()(input_ids=held_out, labels=held_out).loss
            model.train()
            mon.log(val_loss=val_loss)
            print(f"step {step}: loss {loss.item():.3f}, validation loss {val_loss.item():.3f}", flush=True)
    mon.close()

    gradients = open_run(args.output_dir).stats(kind="grad", steps=args.steps - 1)
    print(f"The largest gradients of the last step (kernel: {mon.kernel}):")
    for row in gradients.sort_by([("norm", "descending")]).to_pylist()[:3]:
        print(f"  {row['norm']:.3f}  {row['name']}")


if __name__ == "__main__":
    main()
