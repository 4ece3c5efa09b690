"""A record is read as protobuf reads it, or refused. A user's arrays read back as they were."""

import os
import random

import numpy as np
import pytest
import torch
from tfrecord import example_pb2

import train
import yt8m
from tests.helpers import means, shard, video
from yt8m import InputError, Video


class Encoder:
    """Protobuf's wire format, with every freedom that it allows, each taken at some odds."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        freedoms = "pad", "split", "unknown", "repeat"
        self.odds = {name: self.rng.choice([0, 0, 0.05, 0.5]) for name in freedoms}

    def takes(self, freedom):
        return self.rng.random() < self.odds[freedom]

    def varint(self, n):
        groups = [n >> shift & 127 for shift in range(0, max(1, n.bit_length()), 7)]
        *first, last = groups + [0] * self.takes("pad")
        return bytes([*(group | 128 for group in first), last])

    def field(self, number, contents):
        return self.varint(number << 3 | 2) + self.varint(len(contents)) + contents

    def message(self, number, fields):
        """A field whose contents are these fields, in one piece or two."""
        fields = list(fields)
        if self.takes("unknown"):
            unknown = self.rng.choice(
                [b"\x38\x01", b"\x3d1234", self.field(9, b"ab"), self.field(77, b"")]
            )
            fields.insert(self.rng.randint(0, len(fields)), unknown)
        cut = self.rng.randint(0, len(fields))
        pieces = [fields[:cut], fields[cut:]] if self.takes("split") else [fields]
        return [self.field(number, b"".join(piece)) for piece in pieces]

    def mapping(self, number, values):
        entries = []
        for name, fields in self.rng.sample(list(values.items()), len(values)):
            for value in [fields[:1]] * self.takes("repeat") + [fields]:  # the last one counts
                entry = self.message(2, value)
                entry.insert(self.rng.randint(0, len(entry)), self.field(1, name.encode()))
                entries += self.message(1, entry)
        return self.message(number, entries)

    def payload(self):
        labels = [self.field(1, self.varint(n)) for n in self.rng.sample(range(2, 999), 3)]
        context = {
            "id": self.message(1, [self.field(1, b"clip")]),
            "labels": self.message(3, labels),
        }
        lists, T = {}, self.rng.choice([0, 1, 3])
        for name, width in ("rgb", 1024), ("audio", 128):
            if T:
                rows = [
                    self.message(1, [self.field(1, self.rng.randbytes(width))]) for _ in range(T)
                ]
                lists[name] = [self.field(1, b"".join(row)) for row in rows]
            else:
                halves = np.float32([self.rng.random() for _ in range(width)]).reshape(2, -1)
                floats = [self.field(1, half.tobytes()) for half in halves]
                context[f"mean_{name}"] = self.message(2, floats)
        fields = self.mapping(1, context) + (self.mapping(2, lists) if T else [])
        self.rng.shuffle(fields)
        return b"".join(fields)


def by_protobuf(payload):
    record = example_pb2.SequenceExample.FromString(payload)
    context, lists = record.context.feature, record.feature_lists.feature_list
    parts = []
    for name in "rgb", "audio":
        if name in lists:
            parts.append(
                [list(frame) for row in lists[name].feature for frame in row.bytes_list.value]
            )
        else:
            parts.append([mean] if (mean := context[f"mean_{name}"].float_list.value[:]) else [])
    return context["id"].bytes_list.value[:], context["labels"].int64_list.value[:], *parts


def test_a_record_is_read_as_protobuf_reads_it_or_refused():
    read = 0
    for seed in range(600):
        encoder = Encoder(seed)
        payload = encoder.payload()
        try:
            ours = yt8m.video_in(memoryview(payload), "a", 1)
        except InputError:
            assert any(encoder.odds.values()), seed
            continue
        ids, labels, rgb, audio = by_protobuf(payload)
        T, read = len(rgb) or len(audio), read + 1
        assert [ours.id.encode()] == (ids or [b"a"]) and ours.labels == labels, seed
        assert ours.rgb.tolist() == (rgb or [[0] * 1024] * T), seed
        assert ours.audio.tolist() == (audio + [[0] * 128] * T)[:T], seed
    assert read > 200


def test_two_messages_end_to_end_are_one():
    whole = video("x", [3, 4])
    sound = example_pb2.SequenceExample.FromString(yt8m.serialize_video(whole._replace(rgb=None)))
    del sound.context.feature["labels"]
    payload = yt8m.serialize_video(whole._replace(audio=None)) + sound.SerializeToString()
    read = yt8m.parse_video(memoryview(payload))
    assert read.labels == [3, 4] and np.array_equal(read.rgb, whole.rgb)
    assert np.array_equal(read.audio, whole.audio)


# A user's arrays.

FORMS = {
    "tensor": torch.tensor,
    "list": lambda stored: stored.tolist(),
    "int64": lambda stored: stored.astype(int),
    "float64": lambda stored: yt8m.dequantize(stored).astype(float),
    "float list": lambda stored: yt8m.dequantize(stored).tolist(),
    "with a gradient": lambda stored: torch.tensor(yt8m.dequantize(stored), requires_grad=True),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_three_calls_take_the_same_arrays(trained, form):
    right, model = video("é", [3, 17]), train.load_model(trained)
    given = Video("é".encode(), torch.tensor([3, 17]), form(right.rgb), form(right.audio))
    (read,) = yt8m.read_videos(shard("a", given))
    assert (read.id, read.labels) == ("é", [3, 17]) and np.array_equal(read.rgb, right.rgb)
    assert np.array_equal(yt8m.quantize(given.audio), right.audio)
    assert np.array_equal(train.predict_video(model, given), train.predict_video(model, right))


@pytest.mark.parametrize("nothing", [None, np.zeros((6, 1024)), np.zeros((6, 1024), np.uint8)])
def test_an_absent_part_is_left_out(trained, nothing):
    sound, model = video()._replace(rgb=nothing), train.load_model(trained)
    (read,) = yt8m.read_videos(shard("a", sound))
    assert os.path.getsize("a") < 1024 and not read.rgb.any()
    from_shard = train.predict_shards(model, "a", float32=True).probabilities[0]
    assert train.predict_video(model, sound) == pytest.approx(from_shard)
    (mean,) = yt8m.read_videos(shard("b", means()._replace(audio=None)))
    assert np.array_equal(mean.rgb, means().rgb) and not mean.audio.any()


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"audio": torch.tensor(video().audio).float()}, r"astype\(np.uint8\).*dequantize"),
        ({"rgb": video().rgb.mean(0), "audio": None}, r"astype\(np.uint8\).*dequantize"),
        ({"audio": video(T=9).audio}, "9 rows of audio for 6 pictures; resample"),
        ({"rgb": None, "audio": None}, "no frames"),
        ({"rgb": video().audio}, "give it as .T, 1024."),
        ({"rgb": np.full((6, 1024), np.nan)}, "NaN"),
    ],
)
def test_the_calls_refuse_the_same_arrays(trained, change, cause):
    wrong = video()._replace(**change)
    with pytest.raises(InputError, match=f"a, video 1: .*{cause}"):
        shard("a", wrong)
    with pytest.raises(InputError, match=cause):
        train.predict_video(train.load_model(trained), wrong)


def test_the_writer_drops_two_rows_of_sound_and_names_the_releases():
    (read,) = yt8m.read_videos(shard("a", video()._replace(audio=video(T=8).audio)))
    assert np.array_equal(read.audio, video(T=8).audio[:6])
    with pytest.raises(InputError, match="no release='audioset'.*'AudioSet'"):
        shard("a", video(release="audioset"))
    with pytest.raises(InputError, match="astype"):
        yt8m.quantize(video().rgb / 1.5)
