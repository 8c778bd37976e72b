"""`inspect --by-layer`."""

import json

from harness import mlp, supervised

from trainhlo.cli import main


def test_each_layer_has_its_flops_and_bytes(tmp_path, capsys):
    supervised(mlp()).export(export_node_metadata=True, reference=False).save(tmp_path)
    assert main(["inspect", str(tmp_path), "--by-layer", "--json"]) == 0
    rows = {row["layer"]: row for row in json.loads(capsys.readouterr().out)}
    first, last = 2 * 8 * 3 * 4, 2 * 8 * 4 * 2  # the first layer's input needs no gradient
    flops = {layer: (row["flops"], row["backward_flops"]) for layer, row in rows.items() if row["flops"]}
    assert flops == {"model.0": (2 * first, first), "model.2": (3 * last, 2 * last)}
    assert [rows[layer]["weight_bytes"] for layer in ("model.0", "model.1", "model.2")] == [4 * 16, 0, 4 * 10]
    # A tanh, and for its gradient two multiplications and a subtraction from a scalar, on float32[8,4].
    assert rows["model.1"]["bytes"] == 128 * (2 + 3 + 3 + 2) + 4 and rows["(optimizer)"]["bytes"] > 0
    assert main(["inspect", str(tmp_path), "--by-layer"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:3] == ["total", str(2 * first + 3 * last), "FLOP"]


def test_it_says_how_to_get_the_layers(tmp_path, capsys):
    supervised(mlp()).export(reference=False).save(tmp_path)
    assert (
        main(["inspect", str(tmp_path), "--by-layer"]) == 2 and "export_node_metadata=True" in capsys.readouterr().err
    )
