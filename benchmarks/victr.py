"""Times configs/victr.py on COCO's annotations, and on several copies of their captions.

    python benchmarks/victr.py ANNOTATIONS.zip [COPY_COUNT]

In each extra copy, two words of every caption are swapped for others from the data, so that no
caption is parsed twice and the graphs grow.
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path


def multiply_captions(captions_file: Path, copy_count: int) -> int:
    content, rng = json.loads(captions_file.read_bytes()), random.Random(0)
    originals = list(content["annotations"])
    vocabulary = [word for entry in originals for word in entry["caption"].split() if len(word) > 3]
    for entry in originals * (copy_count - 1):
        words = entry["caption"].split()
        long_word_indices = [i for i, word in enumerate(words) if len(word) > 3]
        for i in rng.sample(long_word_indices, min(2, len(long_word_indices))):
            words[i] = rng.choice(vocabulary)
        content["annotations"].append(entry | {"caption": " ".join(words)})
    captions_file.write_text(json.dumps(content))
    return len(content["annotations"])


with tempfile.TemporaryDirectory() as directory:
    data, copy_count = Path(directory, "data"), int(sys.argv[2]) if sys.argv[2:] else 1
    zipfile.ZipFile(sys.argv[1]).extractall(data)
    captions = sum(multiply_captions(path, copy_count) for path in data.rglob("captions_*.json"))
    flags = ["--config=victr", f"--config.data.path={data}", f"--workdir={directory}/run"]
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ufc_jax.main", *flags], check=True)
    seconds, peak = (
        time.perf_counter() - start_time,
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
    )
    print(
        json.dumps(
            {
                "captions": captions,
                "seconds": round(seconds),
                "peak_gb": round(peak * 1024 / 1e9, 2),
            }
        )
    )
