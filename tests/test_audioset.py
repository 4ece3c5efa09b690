"""Fetching AudioSet, from an archive of our own making and a server on this machine."""

import gzip
import io
import os
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from plumbing import audioset
from tests.helpers import indexed, refused, shard, video

NAMES = ["aB", "Ab", "ab", "AB", "-_", "zz", "Zz"]  # a disk that ignores case would keep three


def fetch(*argv):
    audioset.main([*map(str, argv)])


@pytest.fixture
def archive():
    with tarfile.open("features.tar.gz", "w:gz") as tar:
        for name in NAMES:
            for split in "eval", "unbal_train", "bal_train":
                clip = Path(shard("one", video(f"{split}/{name}", T=2))).read_bytes()
                member = tarfile.TarInfo(f"audioset_v1_embeddings/{split}/{name}.tfrecord")
                member.size = len(clip)
                tar.addfile(member, io.BytesIO(clip))
    os.remove("one")
    Path("names.csv").write_text("index,mid,display_name\n")
    return Path("features.tar.gz")


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        target.write(source.read(9000 if self.path.endswith("?cut") else -1))


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("where", ["{}/", ""])
def test_every_clip_is_kept_in_order_of_name(archive, server, where):
    fetch(f"{where.format(server)}{archive}", "--names", f"{server}/names.csv")
    assert sorted(os.listdir("audioset")) == ["bal_train", "class_labels_indices.csv", "eval"]
    for split in "bal_train", "eval":
        videos = indexed(f"audioset/{split}")
        assert [v.id for v in videos.read(range(7))] == [f"{split}/{n}" for n in sorted(NAMES)]
        assert len(videos) == 7 and len(videos.shards) <= 5
    assert "already there" in refused(archive, "--names", "names.csv", by=fetch)


def test_it_stops_once_it_has_every_shard(archive, monkeypatch):
    monkeypatch.setattr(audioset, "SHARDS", {"bal_train": 1, "eval": 1})
    archive.write_bytes(archive.read_bytes()[:-999])
    fetch(archive, "--names", "missing.csv")
    assert len(indexed("audioset")) == 2


def test_a_download_that_is_cut_short_leaves_nothing(archive, server):
    whole = archive.read_bytes()
    Path("end.gz").write_bytes(whole[:-4])
    Path("page.gz").write_text("<html>")
    Path("other.gz").write_bytes(gzip.compress(bytes(10240)))
    before = sorted(os.listdir())
    for source in f"{server}/{archive}?cut", f"{server}/none", "end.gz", "page.gz", "other.gz":
        assert refused(source, "--names", "names.csv", by=fetch).startswith(f"error: {source}: ")
        assert sorted(os.listdir()) == before
