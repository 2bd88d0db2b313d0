import shlex
from pathlib import Path

import bulwarq as bq


def test_suggested_commands_repeat_the_encoding_and_the_kept_columns(bulwarq, refused):
    wards = "Genève", "Zürich", "Köln", "Malmö"
    rows = (f"{i % 2 + i * 37 % 101 / 99:.3f},{wards[i % 4]},{'ab'[i % 2]}" for i in range(80))
    Path("t.csv").write_text("\n".join(["dose,ward,kind", *rows]), "cp1252")
    train = "train", "t.csv", "-o", "m", "--label", "kind", "--encoding", "cp1252", "--epochs", 20
    assert "--keep ward" in refused(*train)
    audit = bulwarq(*train, "--keep", "ward").err.splitlines()[-1].removeprefix("Next: bulwarq")
    lines = bulwarq(*shlex.split(audit)).out.splitlines()
    bulwarq(*next(shlex.split(line)[1:] for line in lines if line.startswith("  bulwarq split")))
    assert bq.load("sealed.safetensors").schema.feature_names == bq.load("m").schema.feature_names
    assert len(bulwarq("predict", "m", "t.csv", "--encoding", "cp1252").out.splitlines()) == 81
