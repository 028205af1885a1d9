"""Files on any fsspec storage, written so that no reader ever sees part of one."""
