"""Races our integrations against the stock libraries, forward and backward in fp32, and prints JSON."""

import argparse
import functools
import importlib.metadata
import json
import runpy
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from sentence_transformers.sentence_transformer import losses
from torch import Tensor
from torch_geometric.nn import LightGCN
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor, to_undirected
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from bipcl.devices import choose_device
from bipcl.tools.bench.measure import Work, describe_machine, race
from bipcl_kernels.integrations.sentence_transformers import MultipleNegativesRankingLoss

DEVICE = choose_device(None)
LIBRARIES = ("sentence-transformers", "transformers", "torch-geometric")

Row = dict[str, Any]


def from_example(file_name: str, name: str) -> Any:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / file_name))[name]


def times_of(steps: dict[str, Work]) -> dict[str, float]:
    """Milliseconds a step. Each step returns its loss, and they must all agree."""
    first, *others = (step() for step in steps.values())
    torch.testing.assert_close(others, [first] * len(others), rtol=1e-4, atol=0)
    return {name: round(time, 2) for name, time in race(steps, DEVICE, 0.5).items()}


def ranking_loss_step(loss_of: Callable[..., Tensor], columns: list[Tensor]) -> Tensor:
    loss = loss_of(columns, None)
    torch.autograd.grad(loss, columns)
    return loss.detach()


def race_ranking_loss(sizes: list[int], dim: int = 384) -> Iterator[Row]:
    stock = losses.MultipleNegativesRankingLoss(None).compute_loss_from_embeddings
    contenders = {
        "stock": stock,
        "stock compiled": torch.compile(stock, fullgraph=True, dynamic=False),
        "ours": MultipleNegativesRankingLoss(None).compute_loss_from_embeddings,
    }
    for pairs in sizes:
        for hard_columns in (0, 1):
            columns = [torch.randn(pairs, dim, device=DEVICE, requires_grad=True) for _ in range(2 + hard_columns)]
            steps: dict[str, Work] = {
                name: functools.partial(ranking_loss_step, loss_of, columns) for name, loss_of in contenders.items()
            }
            yield {"pairs": pairs, "dim": dim, "hard_negatives": hard_columns, "ms": times_of(steps)}


def trainer_step(kind: Any, config: Any, tokens: Tensor, folder: str) -> Work:
    torch.manual_seed(0)
    arguments = TrainingArguments(folder, use_cpu=DEVICE.type == "cpu", report_to="none")
    trainer = kind(GPT2LMHeadModel(config), arguments)
    trainer.current_gradient_accumulation_steps = 1
    n_targets = torch.tensor(tokens[:, 1:].numel())

    def step() -> Tensor:
        trainer.model.zero_grad()
        return trainer.training_step(trainer.model, {"input_ids": tokens, "labels": tokens}, n_targets)

    return step


def race_trainer(sizes: list[int], dim: int = 128, layers: int = 2, length: int = 128) -> Iterator[Row]:
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(n_positions=length, n_embd=dim, n_layer=layers, n_head=4, **no_dropout)
    kinds = {"stock": Trainer, "ours": from_example("hf_trainer.py", "FusedLossTrainer")}
    for size in sizes:
        tokens = torch.randint(config.vocab_size, (size // length, length), device=DEVICE)
        with tempfile.TemporaryDirectory() as folder:
            ms = times_of({name: trainer_step(kind, config, tokens, folder) for name, kind in kinds.items()})
        yield {"tokens": size, "vocabulary": config.vocab_size, "dim": dim, "layers": layers, "ms": ms}


def lightgcn_step(model: Any, graph: Tensor, pairs: Tensor) -> Tensor:
    model.zero_grad()
    loss = model.recommendation_loss(*model(graph, pairs).chunk(2), node_id=pairs.unique())
    loss.backward()
    return loss.detach()


def race_lightgcn(sizes: list[int], dim: int = 64, layers: int = 3, batch: int = 2048) -> Iterator[Row]:
    for events in sizes:
        n_users, n_items = events // 15, events // 30
        n_nodes = n_users + n_items
        users, items = torch.randint(n_users, (events,)), n_users + (n_items * torch.rand(events) ** 2).long()
        edges = to_undirected(torch.stack([users, items])).to(DEVICE)
        # The stock model is fastest with a sparse adjacency that is normalized once, and not in every layer.
        adjacency = to_torch_csr_tensor(*gcn_norm(edges, num_nodes=n_nodes, add_self_loops=False), size=n_nodes)
        contenders = {
            "stock edge_index": (LightGCN, edges),
            "stock sparse": (functools.partial(LightGCN, normalize=False), adjacency),
            "ours": (from_example("pyg_lightgcn.py", "FusedLightGCN"), edges),
        }
        pairs = torch.randint(n_nodes, (2, 2 * batch), device=DEVICE)
        steps: dict[str, Work] = {}
        for name, (kind, graph) in contenders.items():
            torch.manual_seed(0)
            steps[name] = functools.partial(lightgcn_step, kind(n_nodes, dim, layers).to(DEVICE), graph, pairs)
        yield {"nodes": n_nodes, "edges": edges.shape[1], "dim": dim, "layers": layers, "ms": times_of(steps)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="*", default=[256, 1024, 4096], help="for sentence-transformers")
    parser.add_argument("--tokens", type=int, nargs="*", default=[512, 2048], help="for the Trainer")
    parser.add_argument("--events", type=int, nargs="*", default=[100_000, 300_000], help="for LightGCN")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    machine = describe_machine(DEVICE)
    machine["versions"] |= {name: importlib.metadata.version(name) for name in LIBRARIES}
    results = {
        "sentence_transformers": list(race_ranking_loss(arguments.pairs)),
        "hf_trainer": list(race_trainer(arguments.tokens)),
        "pyg_lightgcn": list(race_lightgcn(arguments.events)),
    }
    print(json.dumps(machine | {"integrations": results}, indent=1))


if __name__ == "__main__":
    main()
