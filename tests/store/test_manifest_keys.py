"""Pin the manifest's keys and their order, which released stores depend on."""

import json

from flashstream.store.layouts import BlockOrder, Matrix, Table
from flashstream.store.manifest import StorePart, TableEntry, read_manifest, write_manifest
from flashstream.store.roles import TableKey, TableRole

MATRIX = {
    "encoding": "q4",
    "count": 96,
    "length": 64,
    "per_chunk": 32,
    "by_columns": False,
    "offset": 128,
    "levels": [1, 2],
    "order": "bands",
    "block_rows": 48,
}
TABLE = {"name": "layers/3/qkv_2", "matrices": {"rows": MATRIX}, "shuffled": 8, "alignment": 4096}
ENTRY = {"table": TABLE, "path": "p", "stamp": "s", "metadata": "m"}
PART = {"folder": "f", "key": "k", "info": {"a": 1}, "entries": {"e": ENTRY}, "content": "c"}


def test_manifest_keeps_its_keys_and_their_order(tmp_path):
    matrix = Matrix("q4", 96, 64, 32, False, 128, (1, 2), BlockOrder.BANDS, 48)
    table = Table(TableKey(TableRole.QKV, 3, 2), {"rows": matrix}, 8, 4096)
    parts = {"weights": StorePart("f", "k", {"a": 1}, {"e": TableEntry(table, "p", "s", "m")}, "c")}
    write_manifest(tmp_path, parts)
    manifest = json.loads((tmp_path / "zarr.json").read_text())["attributes"]["flashstream"]
    assert list(manifest) == ["format", "digest", "parts"]
    assert json.dumps(manifest["parts"]) == json.dumps({"weights": PART})
    assert read_manifest(tmp_path) == parts
