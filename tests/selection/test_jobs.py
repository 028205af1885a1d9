import pickle

import pyarrow as pa
import pyarrow.parquet as pq

from support import InThisProcess, texts, texts_of
from tokenblend.selection.jobs import Job


def test_a_request_does_not_grow_with_its_file(project, small_chunks):
    sizes = []

    class Weighing(InThisProcess):
        def submit(self, function, *arguments, preload=None):
            sizes.extend(len(pickle.dumps(one)) for job in arguments if isinstance(job, Job) for one in job.requests)
            return super().submit(function, *arguments)

    documents, path = texts(1500), project.root / "a.parquet"
    pq.write_table(pa.table({"text": documents}), path, row_group_size=15, compression="none")
    assert texts_of(project.source(path, backend=Weighing)) == documents
    assert len(sizes) > 50 and max(sizes) < 600 + len(str(path))
