"""datatrove's way from JSON Lines to token files, as a script for a Python that has datatrove."""

import os
import sys
import time

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    shards, tokenizer, output = sys.argv[1:]
    pipeline = [
        JsonlReader(shards),
        DocumentTokenizer(output, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False),
    ]
    start = time.perf_counter()
    LocalPipelineExecutor(pipeline, tasks=os.cpu_count(), logging_dir=f"{output}-logs").run()
    print(time.perf_counter() - start)
