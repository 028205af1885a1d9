"""The sizes and waits that tests shrink, so that small inputs go the way that large ones do."""

from dataclasses import dataclass


@dataclass(slots=True)
class Limits:
    """Read a value when it is needed, and never keep it in a constant or a default argument."""

    # Stored data rests on these: another value gives other chunks, samples or files.
    chunk_bytes: int = 2 << 20
    small_file_bytes: int = 256 << 10
    one_parquet_segment_bytes: int = 8 << 20
    smallest_sample_chunks: int = 64
    part_bytes: int = 128 << 30
    part_documents: int = 1 << 30
    piece_tokens: int = 8 << 20
    origins_file_chunks: int = 512
    sampled_ids: int = 1 << 15
    """A source with no more distinct documents than this is counted exactly."""
    packing_tokens: int = 4 << 20
    packings_per_file: int = 64
    logits_file_tokens: int = 4 << 20
    records_shard_tokens: int = 32 << 20
    gathered_job_chunks: int = 16
    checksum_bytes: int = 16 << 20
    estimate_bytes: int = 3 << 20
    least_estimate_bytes: int = 96 << 10
    """An estimate tokenizes the first of these two in all, and at least the second at each point."""
    scored_sample_documents: int = 1000
    """The least from which `keep_best` takes its threshold, and the most that the report describes."""

    # Input past these is refused.
    blend_file_bytes: int = 1 << 20
    record_bytes: int = 64 << 20
    record_values: int = 4_000_000
    """Cells of a row, or items of a record's lists and objects. As objects they take up to 30 times their text."""
    json_record_chars: int = 52 << 20
    """The scanner holds a record twice, at four bytes a character if it has one emoji."""
    csv_row_chars: int = 32 << 20
    """`csv` holds a row three times, at up to four bytes a character."""
    table_segment_bytes: int = 256 << 20
    parquet_batch_bytes: int = 128 << 20
    arrow_segment_bytes: int = 192 << 20
    """A segment ends early with the row that reaches this. The segments after it stay where they are."""
    arrow_batch_bytes: int = 384 << 20
    conversation_chars: int = 8 << 20
    """Of a conversation, or of a pair with a loss mask. Rendering and masking take many times their size."""
    rendered_chars: int = 96 << 20
    """Of all the records of a segment, or of a block of a large one."""
    document_tokens: int = 40_000_000
    fast_uncut_bytes: int = 8 << 20  # the fast engines need 50 bytes for each byte of one word
    slow_uncut_bytes: int = 2 << 20  # `tokenizers` needs 80 to 470 for each byte of a text

    # These say how much is held or done at once, and change no output.
    csv_head_chars: int = 1 << 20
    held_table_bytes: int = 16 << 20
    table_slice_bytes: int = 4 << 20
    large_arrow_batch_bytes: int = 32 << 20
    line_group_bytes: int = 4 << 20
    large_segment_bytes: int = 16 << 20
    tokenized_at_once_chars: int = 4 << 20
    text_part_chars: int = 1 << 16
    candidate_tokens: int = 512 << 20
    candidate_documents: int = 1 << 20
    """A costly filter is asked about so many at once, if the limits are that far off."""
    deduplicated_at_once_documents: int = 1 << 14
    scoring_job_bytes: int = 64 << 10
    scanned_at_once_scores: int = 1 << 20
    previewed_scores: int = 100
    memo_file_items: int = 20_000
    recent_chunk_keys: int = 4096
    disk_table_held_bytes: int = 1 << 20
    selection_read_bytes: int = 8 << 20
    survey_job_pieces: int = 16
    blocks_sorted_at_once: int = 1 << 20
    span_bytes: int = 128 << 20
    held_windows: int = 256
    batch_tokens: int = 1 << 20
    spans_at_once: int = 64
    export_job_tokens: int = 32 << 20
    traced_at_once_documents: int = 1 << 20
    megatron_s3_read_bytes: int = 256 << 20
    one_request_bytes: int = 5 << 20
    least_upload_part_bytes: int = 5 << 20
    compared_at_once_documents: int = 1 << 21
    counted_input_bytes: int = 4 << 30
    sorted_at_once_rows: int = 1 << 18
    predictions_file_bytes: int = 64 << 20
    least_teacher_job_tokens: int = 4096
    cpu_batch_tokens: int = 2048
    gpu_batch_tokens: int = 16384
    """Of a model's forward pass. A server's answers are kept by batches of the second size."""
    rehearsed_chunks: int = 3
    """Tokenizing a source of this size costs about as much as sampling a large one."""

    fit_resamples: int = 40

    # Waits.
    unsaved_scores_seconds: float = 30
    request_retry_seconds: tuple[float, ...] = (0.2, 1.0, 3.0)
    lease_seconds: float = 300
    """Long enough to outlast clock differences between machines and a stalled renewal."""
    lease_poll_seconds: float = 0.5
    reserved_chunks_seconds: float = 3 * 24 * 3600
    hub_timeout_seconds: float = 30.0
    """The longest silence of the Hub. An answer that keeps coming may take any time."""
    dask_connect_seconds: float = 15
    dask_patience_seconds: float = 60
    dask_give_up_seconds: float = 600
    """How long to wait after the last worker has left, where there is no batch system to ask."""
    dask_ask_seconds: float = 30
    """While there is no worker: how often the batch system is asked. A worker has as long to restart."""
    dask_recount_seconds: float = 2
    teacher_job_seconds: float = 20
    unpublished_predictions_seconds: float = 30
    """How long a job that takes longer than planned may hold its predictions back."""
    progress_seconds: float = 3
    """The least between two reports to Prefect, which take two requests each. Its Cloud allows 400 a minute."""


LIMITS = Limits()
