"""Shards, the index, name lists and submissions, whole and broken."""

import errno
import gzip
import itertools
import math
import os
import random
import re
import shutil
import sys
import time
from operator import attrgetter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from tfrecord import TFRecordWriter, example_pb2
from tfrecord.reader import tfrecord_iterator

import data
import gap
import train
import yt8m
from plumbing import InputError
from plumbing.reading import index, shards, tables, workers
from plumbing.reading.classes import Vocabulary
from tests.helpers import (
    HERE,
    STORED,
    TINY,
    command,
    foreign,
    googles,
    indexed,
    means,
    mediapipe,
    raw,
    refused,
    scored,
    scores_in,
    script,
    shard,
    video,
)

# Shards.


@pytest.mark.parametrize(
    "key, id, release",
    [
        ("video_id", "Ab-_4567890", 2017),
        ("video_id", "Ab-_4567891", None),
        ("video_id", "100273987", None),  # only unlabelled test videos had such ids
        ("id", "Gf7u", 2018),
        ("id", "v_01", None),
        ("id", "clip_007", None),
        ("id", "a.ts", None),
    ],
)
def test_reads_what_another_writer_wrote(key, id, release):
    context = {"id": None, key: (id.encode(), "byte"), "labels": ([9, 2], "int")}
    (read,) = yt8m.read_videos(foreign("a", context, rgb=raw(3, 1024), audio=raw(3, 128)))
    assert (read.id, read.labels, read.release) == (id, [9, 2], release)
    assert read.rgb.tolist() == [[1] * 1024, [2] * 1024, [3] * 1024]
    assert read.audio[:, -1].tolist() == [1, 2, 3]
    context |= {"mean_rgb": (np.arange(1024.0), "float"), "mean_audio": ([0.5] * 128, "float")}
    (read,) = yt8m.read_videos(foreign("b", context))
    assert read.rgb.tolist() == [list(range(1024))] and read.audio.tolist() == [[0.5] * 128]


@pytest.mark.parametrize(
    "key, ids, release",
    [
        ("id", "02aa p7aa", 2018),
        ("id", "0001 0002", None),
        ("id", "9f3c e07b", None),
        ("id", "Gf7u clip", 2018),
        ("id", "Gf7u clip5", None),
        ("video_id", "a2FjcwTi4ts a2MTpcwVfBY", 2017),
        ("video_id", "5d41402abc4 7d793037a07", None),
        ("video_id", "00000000000 00000000001", None),
    ],
)
def test_a_shard_is_a_releases_only_if_all_its_ids_are(key, ids, release):
    googles("a", *map(means, ids.split()), key=key)
    assert indexed("a").shards[0].release == release


@pytest.mark.parametrize("release", [2017, 2018, "AudioSet", None])
def test_shards_from_our_earlier_writer_read_as_before(release):
    path = STORED / "format-2" / "written" / f"{release}.tfrecord"
    first, second = yt8m.read_videos(path)
    assert (first.id, first.labels, second.labels, first.release) == ("0001", [1, 2], [3], release)
    assert np.array_equal(first.rgb, video("0001", T=1).rgb)
    assert indexed(path).shards[0].release == release


def test_another_reader_reads_what_we_wrote():
    written = video("x", [3, 4], 2)
    (record,) = map(bytes, tfrecord_iterator(str(shard("a", written))))
    example = example_pb2.SequenceExample.FromString(record)
    assert example.context.feature["labels"].int64_list.value == [3, 4]
    frames = example.feature_lists.feature_list["audio"].feature
    assert frames[1].bytes_list.value == [written.audio[1].tobytes()]


@pytest.mark.parametrize("seed", range(12))
def test_whatever_is_written_reads_back(seed):
    rng = random.Random(seed)
    release, written = rng.choice([None, 2017, 2018]), []
    for _ in range(4):
        id = "".join(rng.choices("aB0_-" if release else 'aB ,"é漢/\\.', k=rng.randint(1, 200)))
        labels = rng.sample(range(3862), rng.randint(bool(release), 25))
        T = rng.choice([1, 2, 16, 301])
        written.append(video(id, labels, T, release) if seed % 2 else means(id, labels, release))
    path = shard("a", *written)
    both = itertools.chain(yt8m.read_videos(path), indexed(path).read([0, 1, 2, 3]))
    for ours, read in zip(written * 2, both, strict=True):
        assert (read.id, read.labels, read.release) == (ours.id, ours.labels, release)
        assert np.array_equal(read.rgb, ours.rgb) and np.array_equal(read.audio, ours.audio)


def test_quantisation():
    assert yt8m.dequantize(np.uint8([0, 255])).tolist() == [-1.9921875, 2.0078125]
    every = np.arange(256, dtype=np.uint8)
    assert np.array_equal(yt8m.quantize(yt8m.dequantize(every)), every)
    assert yt8m.quantize(np.array([-9.0, 9.0, 1, 1])).tolist() == [0, 255, 191, 191]
    with pytest.warns(UserWarning, match="scale"):
        yt8m.quantize(np.full(1024, 1 / 32))


def test_features_that_would_mostly_be_clipped_are_refused():
    with pytest.raises(InputError, match="beyond ±2.*scale them"):
        yt8m.quantize(np.pad(np.full(128, 30.0), (0, 896)))


@pytest.mark.parametrize("row", [[0, 0, 1, 0], [0, 0], np.eye(5)[2], np.eye(5, dtype=bool)[2]])
def test_a_row_of_zeros_and_ones_is_not_written(row):
    with pytest.raises(InputError, match="a, video 1: .*zeros and ones.*flatnonzero"):
        shard("a", video()._replace(labels=row))


def test_rows_of_two_classes_are_refused_too():
    shard("a", video("x", [0, 1]), video("y", [1, 0]))
    assert "zeros and ones" in refused("--data", "a", *TINY)


def test_any_damaged_byte_or_cut_is_caught():
    whole = Path(shard("a", video("a", T=1), video("b", T=1))).read_bytes()
    half, rng = len(whole) // 2, random.Random(0)
    for at in range(half, len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ rng.randint(1, 255)]) + whole[at + 1 :]
        for n, damaged in enumerate([flipped, whole[: max(at, half + 1)]]):
            Path(f"b{at}{n}").write_bytes(damaged)
            with pytest.raises(InputError, match=f"b{at}{n}, record 2"):
                list(yt8m.read_videos(f"b{at}{n}"))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7\n"
TERABYTES = (5 << 40).to_bytes(8, "little")


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda whole: b"", "empty"),
        (lambda whole: whole[:-9], "cut short"),
        (lambda whole: whole + bytes(4096), "record 2: the file is padded with zeros"),
        (lambda whole: TERABYTES + TFRecordWriter.masked_crc(TERABYTES), "past the limit"),
        (lambda whole: b"<!DOCTYPE html><h1>403</h1>", "web page"),
        (lambda whole: b"VideoId,LabelConfidencePairs\n", "CSV.*only TFRecord"),
        (gzip.compress, "gzip"),
        (lambda whole: whole[:-900] + bytes(900), "record 1: the data is damaged"),
        (lambda whole: POINTER, "git lfs pull"),
        (lambda whole: whole[12:-4], "no TFRecord framing"),
        (lambda whole: Path(mediapipe("f")).read_bytes(), "read_mediapipe"),
        (lambda whole: yt8m.wrap_record(b"\x0a\xff\xff"), "not a YouTube-8M record"),
    ],
)
def test_broken_files(change, cause):
    path = shard(Path("train0.tfrecord"), video())
    path.write_bytes(change(path.read_bytes()))
    assert re.search(f"train0.tfrecord, .*{cause}", refused("--data", ".", *TINY))
    assert not Path("runs").exists()


def test_a_git_lfs_pointer_is_named_wherever_it_stands(toy):
    Path("file").write_bytes(POINTER)
    assert "git lfs pull" in refused("--data", toy, "--predict", "file")
    assert "git lfs pull" in refused("--data", toy, *TINY, "--names", "file")
    with pytest.raises(InputError, match="file: .*git lfs pull"):
        yt8m.read_mediapipe("file")


@pytest.mark.parametrize(
    "context, lists, cause",
    [
        ({}, {"rgb": ([[0.5] * 1024], "float")}, "floats"),
        ({}, {"RGB/feature/floats": ([[0.5] * 1024], "float")}, "read_mediapipe"),
        ({}, {"rgb": raw(2, 1000)}, "1024 bytes wide"),
        ({}, {"rgb": ([bytes(1023), bytes(1025)], "byte")}, "1024 bytes wide"),
        ({}, {"rgb": raw(0, 1024)}, "no frames"),
        ({}, {"pixels": raw(2, 9)}, "no rgb or audio.*pixels"),
        ({}, {"rgb": raw(2, 1024), "sound": raw(2, 64)}, "unknown key 'sound'"),
        ({}, {"RGB": raw(2, 1024), "audio": raw(2, 128)}, "unknown key 'RGB'"),
        ({"mean_rgb": ([0.5] * 1024, "float"), "snd": ([0.5] * 128, "float")}, {}, "key 'snd'"),
        ({}, {"rgb": raw(60, 1024), "audio": raw(20, 128)}, "20 audio frames for 60"),
        ({}, {"rgb": raw(100_001, 1024)}, "past the limit"),
        ({"labels": ([-1], "int")}, {"rgb": raw(1, 1024)}, "label -1"),
        ({"labels": ([10**5], "int")}, {"rgb": raw(1, 1024)}, "label 100000"),
        ({"labels": ([b"cat"], "byte")}, {"rgb": raw(1, 1024)}, "not integers"),
        ({"labels": ([0, 1, 0], "int")}, {"rgb": raw(1, 1024)}, "zeros and ones"),
        ({"id": None}, {"rgb": raw(1, 1024)}, "id is missing"),
        ({"mean_rgb": ([0.5] * 9, "float")}, {}, "1024 floats wide"),
        ({"mean_rgb": ([math.nan] * 1024, "float")}, {}, "NaN"),
    ],
)
def test_other_contents(context, lists, cause):
    with pytest.raises(InputError, match=f"odd, record 1: .*{cause}"):
        list(yt8m.read_videos(foreign("odd", context, **lists)))


def test_missing_audio_reads_as_zero_bytes():
    (read,) = yt8m.read_videos(foreign("a", rgb=raw(4, 1024)))
    assert read.audio.shape == (4, 128) and not read.audio.any()
    (read,) = yt8m.read_videos(foreign("a", rgb=raw(4, 1024), audio=raw(3, 128)))
    assert read.audio[:, 0].tolist() == [1, 2, 3, 0]
    assert next(iter(data.loader("a", crop=False))).frames[0, :, -1].tolist() == [1, 2, 3, 0]


def test_an_id_in_latin_1_is_read():
    foreign("a", {"id": ("café.mp4".encode("latin-1"), "byte")}, rgb=raw(2, 1024))
    assert next(iter(data.loader("a"))).ids == [r"caf\xe9.mp4"]


@pytest.mark.parametrize("sound", [4, 60])
def test_mediapipes_features(sound):
    read = yt8m.read_mediapipe(mediapipe("features.pb", sound))
    assert (read.id, read.rgb.shape, read.audio.shape) == ("/videos/a.mp4", (3, 1024), (3, 128))
    assert read.rgb[:, 0].tolist() == [63, 127, 191] and read.audio[0, -1] == 255
    with pytest.raises(InputError, match="a: "):
        yt8m.read_mediapipe(shard("a", video()))


def test_mediapipes_loud_audio_is_clipped():
    record = example_pb2.SequenceExample()
    frame = record.feature_lists.feature_list["AUDIO/feature/floats"].feature.add()
    frame.float_list.value.extend([-16, 23] * 64)
    Path("loud.pb").write_bytes(record.SerializeToString())
    assert yt8m.read_mediapipe("loud.pb").audio.tolist() == [[0, 255] * 64]


def test_audioset_trains_as_it_comes(capsys):
    for n, folder in enumerate(["bal_train", "bal_train", "eval"]):
        os.makedirs(f"audioset/{folder}", exist_ok=True)
        context = {"id": None, "video_id": (b"--4gqARaE%dE" % n, "byte"), "labels": ([526], "int")}
        foreign(f"audioset/{folder}/-{n}.tfrecord", context, audio_embedding=raw(8 + n, 128))
    Path("n.csv").write_text(
        "index,mid,display_name\n" + "".join(f'{n},/m/0,"S, {n}"\n' for n in range(527))
    )
    command("--data", "audioset", "--hidden", 2, "--epochs", 1, "--names", "n.csv", "--out", "run")
    assert attrgetter("classes", "inputs")(train.load_model("run").settings) == (527, "audio")
    assert re.search(r"--4gqARaE2E: S, 526 .*\(true: S, 526\)\n", capsys.readouterr().out)
    assert "only audio features" in refused("--data", "audioset", "--model", "visual")

    for name in "bark", "my song":  # as the VGGish demo writes them: no id, no labels
        foreign(f"{name}.tfrecord", {"id": None, "labels": None}, audio_embedding=raw(4, 128))
    command("--test", "*.tfrecord", "--predict", "run", "--out", "p")
    assert list(scores_in("p/test.csv")) == ["bark", "my song"]
    Path("two").write_bytes(Path("bark.tfrecord").read_bytes() * 2)
    assert [one.id for one in yt8m.read_videos("two")] == ["two", "two#2"]


def test_a_write_leaves_a_download_of_the_same_name():
    Path("a.partial").write_text("half a download")
    shard("a", video())
    assert Path("a.partial").read_text() == "half a download"


def test_a_refused_write_leaves_the_old_file():
    narrow = video()._replace(rgb=np.zeros((6, 512)))
    shard("a", video("old"))
    with pytest.raises(InputError, match="a, video 2: .*1024"):
        shard("a", video(), narrow)
    with pytest.raises(InputError, match="^a: .*all as frames"):
        shard("a", video(), means())
    assert [v.id for v in yt8m.read_videos("a")] == ["old"] and os.listdir() == ["a"]


# Finding shards, and their splits.


def test_finding_shards():
    for name in "d[1]/deep/trainA.tfrecord", "d[1]/testb.tfrecord", "d[1]/plan.json":
        shard(name, video(name))
    shard("outside.tfrecord", video())
    for link, target in ("up", ".."), ("again", ".."), ("out", "../.."), ("self", "self"):
        os.symlink(target, f"d[1]/deep/{link}")
    assert [path.name for path, _ in shards.find("d[1]").values()] == [
        "testb.tfrecord",
        "trainA.tfrecord",
    ]
    assert shards.find(["d*/*"]) == shards.find("d[1]") == shards.find("d*/**/*.tfrecord")


def test_folders_that_link_to_each_other_are_read_once():
    for one, other in itertools.permutations("abcdef", 2):
        os.makedirs(f"d/{one}", exist_ok=True)
        os.symlink(f"../{other}", f"d/{one}/{other}")
    assert len(list(shards.walk("d"))) == 7


def test_a_link_to_a_folder_names_its_split():
    shard("d/raw/0.tfrecord", video())
    os.symlink("raw", "d/validate")
    assert [splits for _, splits in shards.find("d").values()] == [{"validate"}]
    os.symlink("raw", "d/train")
    assert "say train and validate; give it to" in refused("--data", "d")


@pytest.mark.parametrize("spelling", ["d/../d/train1.tfrecord", "link/train1.tfrecord", "alias"])
def test_a_flag_takes_a_shard_by_any_spelling(spelling):
    shard("d/train0.tfrecord", video("a"))
    shard("d/train1.tfrecord", video("b"))
    os.symlink("d", "link")
    os.symlink("d/train1.tfrecord", "alias")
    files = shards.assign(["d"], {"test": [spelling]}, training=True)
    assert files == {"train": [Path("d/train0.tfrecord")], "validate": [], "test": [Path(spelling)]}


def test_an_unreadable_folder_is_an_error(monkeypatch):
    def scandir(path, usual=os.scandir):
        if path.endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return usual(path)

    shard("d/locked/train.tfrecord", video())
    monkeypatch.setattr(os, "scandir", scandir)
    assert re.search("locked: Permission denied; check its permissions", refused("--data", "d"))


def assigned(files, *paths, training=True, **told):
    """The split of each of these files, by its first letters."""
    for name in files.split():
        shard(f"{name}.tfrecord", video())
    found = shards.assign(paths, told, training)
    splits = {str(path): split for split, paths in found.items() for path in paths}
    return " ".join(splits[f"{name}.tfrecord"] for name in files.split())


@pytest.mark.parametrize(
    "split, names",
    [
        ("train", "traina2 TRAIN-1 my_train_0 train/0 bal_train/a Training/deep/0"),
        ("validate", "validateSjJ3 Validate0 validation_0 val_0 val0 eval_0 validate/0 eval/--"),
        ("validate", "valid/0 my_val_set/a/0 valset/0"),
        ("test", "test0z test/0 clips.test testdata/0 test_videos/test0"),
        ("train", "valley evaluate_me interval_0 contest"),  # these say nothing
    ],
)
def test_names_give_the_split(split, names):
    files = " ".join(f"d/{name}" for name in names.split())
    for given in "d", "d/**/*.tfrecord":
        assert set(assigned(files, given).split()) == {split}


@pytest.mark.parametrize(
    "files, paths",
    [
        ("X/train0 X/validate0 X/test0", "X"),
        ("X/train0 X/validate0 X/test0", "X/train0.tfrecord X/v* X/test*"),
        ("X/train/0 X/val/0 X/test/0", "X"),
        (
            "X/train/frames/0 X/val/frames/0 X/test/frames/0",
            "X/train/frames X/val/frames X/test/frames",
        ),
        ("X/train/frames/0 X/val/frames/0 X/test/frames/0", "X/*/frames"),
    ],
)
@pytest.mark.parametrize("folder", ["d", "training_data", "val", "test", "my_test/eval"])
def test_a_folder_that_holds_all_the_splits_may_have_any_name(files, paths, folder):
    files, paths = files.replace("X", folder), paths.replace("X", folder)
    assert assigned(files, *paths.split()) == "train validate test"


@pytest.mark.parametrize(
    "files",
    [
        "training_data/test_videos/part6 training_data/part0",
        "training_data/test_videos/part6",
        "d/test_of_mine/0 d/1",
        "d/val/train0005 d/train/train0001",
        "d/val/train0005 d/val/validate0 d/train0001",
        "d/train/validate0 d/train1",
        "d/train_val",
        "d/train_and_val/0",
    ],
)
def test_in_doubt_a_shard_is_not_trained_on(files):
    doubtful = files.split()[0]
    with pytest.raises(InputError, match=f"{doubtful}.*--train, --validate or --test"):
        assigned(files, doubtful.split("/")[0])
    flagged = shards.assign([doubtful.split("/")[0]], {"test": [f"{doubtful}.*"]}, training=True)
    assert flagged["test"] == [Path(f"{doubtful}.tfrecord")]


def test_a_folder_is_set_apart_by_the_shards_of_train_too():
    with pytest.raises(InputError, match="train5.* say train and validate"):
        assigned("d/val/train5 d/a/0", "d/val", train=["d/a"])
    assert assigned("my_test/0 my_test/1", "my_test") == "train train"
    assert assigned("e/test_videos/0", "e", training=False) == "test"


def test_inspection_groups_bad_shards_by_cause(monkeypatch, capsys):
    shard("train0.tfrecord", video("a", [1, 2], 3, 2018), video("b", [5], 4, 2018))
    Path("train1\x1b[2J.tfrecord").touch()
    for n in range(50):
        foreign(f"other{n}.tfrecord", {"image": (b"x", "byte")})
    monkeypatch.setattr(sys, "argv", ["yt8m", "."])
    with pytest.raises(SystemExit) as stop:
        yt8m.main()
    out, err = capsys.readouterr()
    assert stop.value.code and err.count("error") == 2 and "49 more" in err and r"train1\x1b" in err
    assert "3862 classes" in out and "2 videos, 7 frames, 3 labels" in out and "1 of 52" in out


def test_output_piped_to_head_ends_quietly(toy):
    process = script(HERE / "yt8m.py", toy)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


# The index.


@pytest.fixture
def scans(monkeypatch, tmp_path):
    """The names of the shards that get read, with a cache that starts empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names, usual = [], index.scan
    monkeypatch.setattr(index, "scan", lambda path: names.append(path.name) or usual(path))
    return names


def test_the_index_survives_a_move_and_follows_every_change(scans):
    shard("d/a", video("x", [1]))
    changing = shard(Path("d/b"), video("y", [2]))
    indexed("d/*")
    before, new = changing.stat(), shard(Path("new"), video("y", [3]))
    time.sleep(0.02)  # a tick of the file system's clock
    changing.write_bytes(new.read_bytes())
    os.utime(changing, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and date
    os.rename("d", "moved")
    videos = indexed("moved/*")
    assert videos.labels.tolist() == [1, 3] and scans == ["a", "b", "b"]
    shard("moved/b", video("y", [4]))
    with pytest.raises(InputError, match="b, record 1: the file has changed"):
        list(videos.read([1]))


def remount(path):
    """The same name, size and date, in another inode."""
    shutil.copy2(path, "copy")
    os.replace("copy", path)


def test_the_index_survives_a_remount_and_is_never_wrong(scans):
    def write(first, last):
        shard("a", video("x", [first]), video("long", T=99), video("y", [last]))
        os.utime("a", (0, 0))

    write(1, 2)
    os.link("a", "keeps its inode in use")
    indexed("a")
    remount("a")
    assert indexed("a").labels.tolist() == [1, 1, 2] and scans == ["a"]
    write(1, 3)
    assert indexed("a").labels.tolist() == [1, 1, 3]
    os.link("a", "and this one")
    write(4, 3)  # far from the end, with the same size and date: only reading can tell
    with pytest.raises(InputError, match="has changed"):
        list(indexed("a").read([0]))
    assert indexed("a").labels.tolist() == [4, 1, 3]
    os.link("a", "and this")
    write(5, 3)
    Path("s.csv").write_text("VideoId,LabelConfidencePairs\nx,5 1\nlong,1 1\ny,3 1\n")
    assert "GAP 1.00000" in scored("s.csv", "--validate", "a")


def test_a_damaged_or_unwritable_cache_changes_nothing(scans, monkeypatch, tmp_path):
    right = indexed(shard("a", video("x", [77_777]), video("y", [2])))
    (entry,) = Path("yt8m/index").iterdir()
    whole = entry.read_bytes()
    for damaged in whole[:-8] + bytes(8), whole[:50], b"", b"rubbish" * 99:
        entry.write_bytes(damaged)
        assert indexed("a").labels.tolist() == [77_777, 2] and entry.read_bytes() == whole
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a"))  # a file
    assert np.array_equal(indexed("a").rows, right.rows)


def test_the_cache_has_a_bound_and_keeps_what_is_in_use(scans, monkeypatch):
    monkeypatch.setattr(index, "CACHE_BYTES", 3 * 4096)
    for n in range(9):
        indexed(shard(f"d/{n}", video()))
    assert len(os.listdir("yt8m/index")) <= 4
    indexed("d/*")
    scans.clear()
    indexed("d/*")
    assert not scans


def test_a_batch_may_come_from_more_shards_than_can_be_open():
    for n in range(150):
        shard(f"d/{n:03}.tfrecord", means(str(n)))
    order = [*range(150), 0, 149, 1]
    assert [one.id for one in indexed("d").read(order)] == list(map(str, order))


def test_workers_make_the_same_index(toy, monkeypatch):
    paths, made = sorted(toy.iterdir()), []
    for count in 0, 2:
        monkeypatch.setenv("XDG_CACHE_HOME", f"cache{count}")
        made.append(index.build(paths, count))
    assert made[0].shards == made[1].shards and np.array_equal(made[0].rows, made[1].rows)
    Path("bad").write_bytes(paths[0].read_bytes()[:-1])
    with pytest.raises(InputError, match="^bad, record 13: the file is cut short"):
        index.build([Path("bad")], workers=2)


@pytest.mark.skipif(workers.START != "fork", reason="a spawned worker runs the script again")
def test_a_script_with_workers_needs_no_main_guard(toy):
    count = "sum(len(batch.ids) for batch in data.loader(sys.argv[1], workers=2))"
    Path("count.py").write_text(f"import sys, data\nprint({count})")
    assert script("count.py", toy / "train*").communicate(timeout=60) == ("78\n", "")


def test_a_worker_that_ends_waits_for_its_queue_alone(monkeypatch):
    threads = [Mock(), Mock()]
    threads[0].name, threads[1].name = "QueueFeederThread", "Thread-1 (_serve)"
    monkeypatch.setattr(workers.threading, "enumerate", lambda: threads)
    workers.finish_sending()
    assert [thread.join.called for thread in threads] == [True, False]


@pytest.mark.skipif(workers.START != "fork", reason="the worker must inherit the fault")
def test_full_shared_memory_is_an_error_not_a_hang(toy, monkeypatch):
    def full(_):
        raise RuntimeError("unable to allocate shared memory")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    with pytest.raises(InputError, match="--workers 0"):
        list(data.loader(toy / "train*", workers=1))


# Names and submissions.


@pytest.mark.parametrize(
    "text",
    [
        "label_id,label_name\n2,Paris, Texas\n0,Café\n1,\n",
        '\ufeffMy topics\r\n\r\nLABEL_ID; Label_Name\r\n0;Café\r\n;\r\n2;"Paris, Texas"\r\n',
        "Café\ntopic 1\nParis, Texas\n",
        '\ufeffCafé\r\n\r\ntopic 1\r\n"Paris, Texas"\r\n\r\n',
        "class,what it is\n0,Café\n1,\n2,Paris, Texas\n",
        "My topics\nname\tid\nCafé\t0\n\t1\nParis, Texas\t2\n",
        '2;"Paris, Texas"\n0;Café\n',
        'Index,Count,Name,Text\n2,5,"Paris, Texas","a,\nb"\n1,5,,\n0,5,Café,c\n',
    ],
)
def test_names(text):
    Path("n.csv").write_bytes(text.encode())
    assert tables.read_names("n.csv", Vocabulary(None, 3)) == [
        "Café",
        "topic 1",
        "Paris, Texas",
    ]
    with pytest.raises(InputError, match="run to 2, but the model has 4|3 lines for 4 classes"):
        tables.read_names("n.csv", Vocabulary(None, 4))


@pytest.mark.parametrize("row", ['1,"Big" Example Band', '1,"Never closed'])
def test_a_stray_quote_is_refused_with_its_line(row):
    Path("n.csv").write_text(f"label_id,label_name\n0,A\n{row}\n2,C\n3,D\n")
    with pytest.raises(InputError, match="n.csv, line 3: not valid CSV"):
        tables.read_names("n.csv", Vocabulary(None, 4))


@pytest.mark.parametrize("text", ["name\nA\nB\n", "id,mid,title\n0,/m/0,A\n1,/m/1,B\n", ""])
def test_names_that_could_be_misread_are_refused(text):
    Path("n.csv").write_text(text)
    with pytest.raises(InputError, match="n.csv: .* lines for 2 classes; give one name"):
        tables.read_names("n.csv", Vocabulary(None, 2))


def test_names_go_by_the_release_not_the_count():
    for name, labels in ("2017", range(4716)), ("2018", range(3862)), ("2019", range(3, 2003, 2)):
        Path(name).write_text("Index,Name\n" + "".join(f"{n},T{n}\n" for n in labels))
    wide = Vocabulary(2018, 4716)
    assert tables.read_names("2018", wide)[3861:3863] == ["T3861", "topic 3862"]
    assert tables.read_names("2019", wide)[2:4] == ["topic 2", "T3"]
    with pytest.raises(InputError, match="2017 release, not the 4716 classes of the 2018"):
        tables.read_names("2017", wide)


def test_a_submission_keeps_float32_scores_and_its_ids_stay_text():
    ids = ["-aB_", 'C:/my "best", é.mp4', "=1+1", "'=1+1", "@A1", "+A1", "-2+3", "'a"]
    scores = np.random.default_rng(0).random((len(ids), 50), np.float32) ** 20
    with open("s.csv", "w", encoding="utf-8", newline="") as file:
        gap.write_submission(file, ids, gap.best(scores, scores < 0))
    written = scores_in("s.csv")
    assert list(written) == ids[:2] + [f"'{id}" for id in ids[2:-1]] + ids[-1:]
    for read, row in zip(written.values(), scores, strict=True):
        assert list(read) == np.argsort(-row)[:20].tolist()
        assert np.array_equal(np.float32(list(read.values())), row[list(read)])
    shard("v", *(video(id, [row.argmax()]) for id, row in zip(ids, scores, strict=True)))
    assert "Hit@1 1.00000  PERR 1.00000\n8 videos, 0 missing" in scored("s.csv", "--data", "v")


@pytest.fixture
def truth():
    videos = [video(id, labels, 1, 2018) for id, labels in [("a", [1]), ("A", [2]), ("b", [0])]]
    return "--data", shard("d/validate.tfrecord", *videos)


SUBMITTED = "VideoId,LabelConfidencePairs\na,1 0.9 2 0.8\nA,2 0.7\n"
WORKED_OUT = f"GAP {(1 + 2 / 3) / 3:.5f}  Hit@1 0.66667  PERR 0.66667\n3 videos, 1 missing"


@pytest.mark.parametrize(
    "text",
    [
        SUBMITTED,
        '\ufeffTry 3\r\nvideoid;"labelconfidencepairs"\r\n\r\nA;2 7e-1\r\n a ; 2 .8  1 .9;\r\n',
    ],
)
def test_a_missing_video_counts_as_missed(text, truth):
    Path("s.csv").write_bytes(text.encode())
    assert WORKED_OUT in scored("s.csv", *truth)


def test_packed_submissions(truth):
    packed = gzip.compress(SUBMITTED.encode())
    Path("s.CSV.GZ").write_bytes(packed)
    assert WORKED_OUT in scored("s.CSV.GZ", *truth)
    for name, cause in ("s.csv.gz", "not a whole gzip file"), ("s.zip", "unpack it"):
        Path(name).write_bytes(packed[:-12])
        assert cause in refused(name, *truth, by=scored)


def test_a_broken_train_shard_leaves_a_way_to_score(truth):
    Path("s.csv").write_text(SUBMITTED)
    Path("d/train.tfrecord").write_bytes(Path(truth[1]).read_bytes()[:99])
    assert re.search(
        "train.tfrecord.*cut short.*--validate", refused("s.csv", "--data", "d", by=scored)
    )
    assert WORKED_OUT in scored("s.csv", "--validate", truth[1])


@pytest.mark.parametrize(
    "row, cause",
    [
        ("a,1 0.5", "id 'a' is repeated"),
        ("B,1 0.5", "not among"),
        ("1.20E+04,1 0.5", "spreadsheet"),
        ("#NAME?,1 0.5", "spreadsheet"),
        ("b,0 12 7 3", "labels with no scores"),
        ("b,1 0.5 1 0.4", "label is repeated"),
        ("b,1 0.5 2", "no score"),
        ("b,1 nan", "not finite"),
        ("b,1 0,5", "0,5"),
        ("b,4000 0.5", "outside"),
    ],
)
def test_bad_submissions(row, cause, truth):
    Path("s.csv").write_text(f"VideoId,LabelConfidencePairs\na,1 1\n{row}\n")
    assert re.search(f"s.csv, line 3: .*{cause}", refused("s.csv", *truth, by=scored))


def test_a_model_with_more_classes_than_the_release_can_be_scored(truth):
    Path("s.csv").write_text(SUBMITTED + "b,4000 0.1\n")
    assert "GAP 0.55556" in scored("s.csv", *truth, "--classes", 4716)
