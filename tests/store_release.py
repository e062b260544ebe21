"""Stores one of everything that a user can store, with its results.

Run `python -m tests.store_release` once for each release. `test_releases.py` opens them all.
"""

import os
import tempfile
from pathlib import Path

import torch

import lswm_kernels
from lswm_kernels import ConvStream, models
from lswm_kernels.cli import main
from lswm_kernels.cli.run_file import RunFile

TEXT = "the quick brown fox jumps over the lazy dog. " * 20
MODULES = [
    ("LSWM", {"input_size": 4, "hidden_size": 6, "num_layers": 2, "heads": 2}),
    ("LSWM", {"input_size": 4, "bidirectional": True, "output_gain": 2.5}),
    ("LSWM", {"input_size": 4, "init": "long_memory", "input_limit": None}),
    ("LongConv", {"d_model": 4, "max_len": 70, "channels": 2, "squash": 0.003}),
    ("LongConv", {"d_model": 4, "max_len": 20, "bidirectional": True, "kernel": "implicit"}),
    ("H3Conv", {"d_model": 4, "max_len": 70, "head_dim": 2}),
    ("LanguageModel", {"vocab_size": 9, "width": 4, "mixers": [*models.MIXERS], "max_len": 70}),
]


def build(name, arguments):
    return getattr(models if name == "LanguageModel" else lswm_kernels, name)(**arguments).eval()


def output(result):
    return result[0] if isinstance(result, tuple) else result


def steps(decoder, x):
    return torch.stack([decoder(x_t) for x_t in x.unbind(1)], 1)


def module_case(name, arguments):
    module = build(name, arguments)
    for parameter in module.parameters():  # or the kernels would hardly show
        parameter.add_(0.1 * torch.randn_like(parameter))
    x = torch.randint(9, (2, 45)) if name == "LanguageModel" else torch.randn(2, 45, 4)
    masks = {"lengths": torch.tensor([45, 31]), "resets": torch.rand(2, 45) < 0.1}
    case = {"name": name, "arguments": arguments, "state_dict": module.state_dict()}
    case |= {"x": x, "masks": masks, "y": output(module(x, **masks))}
    if not arguments.get("bidirectional"):
        decoder = module.decoder(2)
        decoder.prefill(x)
        case["decoder"] = decoder.state_dict()
        case["again"] = output(module(torch.cat([x, x], 1)))[:, 45:]
        if name != "LanguageModel":
            case["carried"] = (module if name == "LSWM" else module.prefill)(x)[1]
    return module, case


def store_run(folder, tokens):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # the file records its text's path
        Path("text").write_text(TEXT)
        recipe = ["--model", "lswm,h3", "--width", "4", "--context", "16", "--steps", "20"]
        main(["train", "--text", "text", *recipe, "--save", str(folder / "run.pt")])
        main(["train", "--resume", str(folder / "run.pt"), "--steps", "23", "--save", "later.pt"])
        paths = {"logits": folder / "run.pt", "logits_at_step_23": Path("later.pt")}
        return {key: RunFile(path).trained_model()(tokens).detach() for key, path in paths.items()}


def store(folder):
    from lswm_kernels.hf import LSWMConfig, LSWMForCausalLM

    folder.mkdir()  # a release's files are never rewritten
    torch.manual_seed(0)
    with torch.no_grad():
        modules, cases = zip(*(module_case(*each) for each in MODULES), strict=True)
        model, case = modules[-1], cases[-1]
        u, kernel = torch.randn(2, 4, 45), torch.randn(4, 70)
        stream = ConvStream(kernel).prefill(u)[1]
        wrapped = LSWMForCausalLM(LSWMConfig(9, 4, models.MIXERS, 70))
        wrapped.model.load_state_dict(case["state_dict"])
    wrapped.save_pretrained(folder / "transformers")
    torch.save(modules, folder / "pickled.pt")
    forward = torch.export.export(model, (case["x"],), case["masks"])
    decoder = model.decoder(2)
    decoder.load_state_dict(case["decoder"])
    step = torch.export.export(decoder, (case["x"][:, 0],))
    for name, program in {"forward": forward, "step": step}.items():
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds local paths
        torch.export.save(program, folder / f"{name}.pt2")
    results = {"modules": cases, "stream": (stream, u, stream.prefill(u)[0]), "text": TEXT}
    torch.save(results | store_run(folder, case["x"]), folder / "results.pt")


if __name__ == "__main__":
    major, minor, *_ = lswm_kernels.__version__.split(".")
    store(Path(__file__).resolve().parent / "data" / f"release_{major}_{minor}")
