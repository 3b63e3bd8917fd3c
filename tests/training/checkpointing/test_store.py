import json

import numpy as np
import pytest

from jmcts.training import RunError
from jmcts.training.checkpointing import store


def save_checkpoint(run_directory, iteration):
    item = {"array": np.full(3, iteration)}
    items = {store.WEIGHTS_ITEM: item, store.STATE_ITEM: item}
    store.save_checkpoint(run_directory, iteration, items, {"seconds": 1.5})


def test_pruning_keeps_ten_spaced_checkpoints_and_the_state_of_the_last_two(tmp_path):
    for iteration in range(1, 14):
        for item_name in (store.WEIGHTS_ITEM, store.STATE_ITEM):
            (tmp_path / "checkpoints" / str(iteration) / item_name).mkdir(parents=True)
    (tmp_path / "checkpoints/3/_CHECKPOINT_METADATA").write_text("damaged")
    (tmp_path / "checkpoints/15.orbax-checkpoint-tmp/weights").mkdir(parents=True)
    save_checkpoint(tmp_path, 14)
    assert len(list(tmp_path.glob("checkpoints/*"))) == 10
    iterations = store.list_iterations(tmp_path)
    assert (len(iterations), iterations[0], iterations[-2:]) == (10, 1, [13, 14])
    assert np.diff(iterations).max() == 2
    assert {path.parent.name for path in tmp_path.glob("checkpoints/*/state")} == {"13", "14"}


def test_a_checksum_mismatch_is_reported_as_damage(tmp_path):
    save_checkpoint(tmp_path, 7)
    item = store.read_item(tmp_path, 7, store.STATE_ITEM)
    assert (item.arrays["array"].tolist(), item.progress["seconds"]) == ([7, 7, 7], 1.5)

    manifest_path = tmp_path / "checkpoints/7/manifest/manifest.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["checksums"]["state"] += 1
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(RunError, match=r"checkpoint 7 .* is damaged: the checksum of state"):
        store.read_item(tmp_path, 7, store.STATE_ITEM)
