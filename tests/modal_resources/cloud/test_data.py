from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from modal_resources.cloud.calls import Call
from tests.support.corpora import damaged_files
from tests.support.hub import LoopbackHub, shard_bytes
from tests.support.language_jobs import write_shards
from training_code.data import sources
from training_code.data.shards import write_shard
from training_code.data.spec import Need
from training_code.errors import SpeedrunError
from training_code.runs.layout import DATA

STORY = "".join(f"Line {n} of a short story.\n" for n in range(500))


def quietly(*progress):
    pass


def test_shards_on_the_volume_are_verified_and_only_bad_ones_fetched(
    modal_cloud, backend, tmp_path
):
    tokens = [[n] * 1000 for n in range(3)]
    source, need = sources.identify("fineweb", tmp_path), Need(train_shards=2)
    with LoopbackHub() as hub:
        modal_cloud.container_env["HF_ENDPOINT"] = hub.url
        names = hub.add_official(tokens)
        modal_cloud.write(DATA / names[0], shard_bytes(tokens[0]))
        modal_cloud.write(DATA / names[1], shard_bytes([7] * 1000))

        dataset = backend.prepare(source, need, quietly)
        assert hub.downloads == {names[1]: 1, names[2]: 1}
        assert backend.prepare(source, need, quietly) == dataset
        assert len(modal_cloud.calls) == 1

        modal_cloud.write(DATA / names[2], shard_bytes([7] * 1000))
        assert backend.prepare(source, need, quietly) == dataset
        assert hub.downloads == {names[1]: 1, names[2]: 2}

    assert damaged_files(dataset, modal_cloud.file(DATA)) == []
    assert not (modal_cloud.gpu_calls or modal_cloud.downloads)
    assert not modal_cloud.calls[0].starts[0][0].can_import("torch")


def test_two_clients_share_the_container_that_tokenizes(
    modal_cloud, backend, tmp_path, monkeypatch
):
    with LoopbackHub() as hub, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.add("me/story", {"a.txt": STORY.encode()})
        source, need = sources.identify("hf://datasets/me/story", tmp_path), Need(train_tokens=2000)
        expected, progress = sources.prepare(source, need, tmp_path, quietly), []
        both = pool.map(
            lambda _: backend.prepare(source, need, lambda *p: progress.append(p)), "ab"
        )
        assert list(both) == [expected] * 2
        assert any(done for _, done, _ in progress)
        assert backend.prepare(source, Need(train_tokens=1000), quietly) == expected
        assert len(modal_cloud.calls) == 1

        with pytest.raises(SpeedrunError, match="me/story has too little for validation"):
            backend.prepare(source, Need(val_tokens=10**6), quietly)


def test_a_corpus_is_checked_here_and_only_the_shards_to_read_go_up(modal_cloud, backend, tmp_path):
    (corpus := tmp_path / "my córpus").mkdir()
    (corpus / "story.txt").write_text(STORY)
    (corpus / "key.json").write_text('{"private_key": ')
    with pytest.raises(SpeedrunError, match=r"key\.json"):
        backend.prepare(sources.identify(str(corpus), tmp_path), Need(), quietly)
    assert not modal_cloud.volumes

    (corpus / "key.json").unlink()
    source = sources.identify(str(corpus), tmp_path, shard_tokens=500)
    here = sources.prepare(source, Need(), tmp_path, quietly)
    there = backend.prepare(source, Need(train_tokens=900), quietly)
    sent = [path for path in modal_cloud.file(DATA).rglob("*") if path.is_file()]
    assert len(sent) == 3 < len(here.train)
    assert list(there.hashes.values()) == list(here.hashes.values())[:3]
    assert damaged_files(there, modal_cloud.file(DATA)) == []
    assert not modal_cloud.calls


def test_own_shards_go_up_once_without_a_container_or_a_link(modal_cloud, backend, tmp_path):
    source = sources.identify(str(write_shards(tmp_path, train_shards=5)), tmp_path)
    dataset = backend.prepare(source, Need(train_shards=3), quietly)
    assert damaged_files(dataset, modal_cloud.file(DATA)) == []
    assert len(list(modal_cloud.file(DATA).rglob("*.bin"))) == 4

    modal_cloud.requests.clear()
    assert backend.prepare(source, Need(train_shards=3), quietly) == dataset
    assert modal_cloud.requests.count("VolumeListFiles") == 1
    assert "VolumePutFiles" not in modal_cloud.requests
    assert not modal_cloud.calls


def test_a_file_that_changes_while_it_is_uploaded_is_not_trusted(modal_cloud, backend, tmp_path):
    source = sources.identify(str(write_shards(tmp_path)), tmp_path)

    def overwrite(task, *_):
        if task.startswith("Uploading"):
            write_shard(Path(source.files[1]), [7] * 40_000)

    with pytest.raises(SpeedrunError, match=r"fineweb_train_000001\.bin changed"):
        backend.prepare(source, Need(), overwrite)
    write_shards(tmp_path)
    assert damaged_files(backend.prepare(source, Need(), quietly), modal_cloud.file(DATA)) == []


def test_an_interruption_stops_the_data_container(modal_cloud, backend, tmp_path):
    with (
        mock.patch.object(Call, "wait", side_effect=KeyboardInterrupt),
        LoopbackHub() as hub,
        pytest.raises(KeyboardInterrupt),
    ):
        modal_cloud.container_env["HF_ENDPOINT"] = hub.url
        backend.prepare(sources.identify("fineweb", tmp_path), Need(train_shards=1), quietly)
    assert modal_cloud.calls[0].terminated
