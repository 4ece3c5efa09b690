"""The peer in TensorFlow: shards to shuffled, cropped, padded batches of bytes with tf.data."""

from typing import Any

import tensorflow as tf

from experiments.race import Round

CONTEXT = {"id": tf.io.FixedLenFeature([], tf.string), "labels": tf.io.VarLenFeature(tf.int64)}
LISTS = {name: tf.io.FixedLenSequenceFeature([], tf.string) for name in ("rgb", "audio")}


def reader(files: list[str]) -> Round:
    """Tuned: it crops before it decodes, and pads and builds labels a batch at a time."""

    def crop(record: Any) -> Any:
        about, frames = tf.io.parse_single_sequence_example(record, CONTEXT, LISTS)
        start = tf.random.uniform([], 0, 5, tf.int32)
        kept = tf.concat([tf.io.decode_raw(frames[name][start::5], tf.uint8) for name in LISTS], 1)
        return about["id"], kept, tf.shape(kept)[0], about["labels"].values + 1  # 0 will be padding

    def multi_hot(ids: Any, frames: Any, lengths: Any, labels: Any) -> Any:
        marks = tf.math.bincount(labels, minlength=3862 + 1, axis=-1, binary_output=True)
        return ids, frames, lengths, marks[:, 1:]

    clips = tf.data.TFRecordDataset(files).map(crop).shuffle(1024)
    batches = clips.padded_batch(128, ([], [None, 1152], [], [None])).map(multi_hot)
    return lambda: sum(len(batch[0]) for batch in batches)
