"""Makes Q4_K_M with llama.cpp's own quantizer.

That runs in a child process, since one long call into C can be stopped in no other way.
"""

from pathlib import Path

from hearthd.child import Child, describe_exit
from hearthd.errors import HearthError
from hearthd.models.files import ProgressCallback
from hearthd.protocol.messages import Loading

TAG = "Q4_K_M"
_QUANTIZER = "hearthd.runtime.llama.quantizer"
_BITS_A_WEIGHT = 5  # An estimate: the most sensitive matrices keep six.


def size_from(f16_bytes: int) -> int:
    return f16_bytes * _BITS_A_WEIGHT // 16


def in_place(path: Path, stage: str, progress: ProgressCallback) -> None:
    """Replaces an F16 file with its quantized form."""
    output = path.with_suffix(".quantized.partial")
    expected_size = size_from(path.stat().st_size)
    output.touch()

    def report(_: object = None) -> None:
        progress(Loading(stage, min(1.0, output.stat().st_size / expected_size), expected_size))

    child = Child(_QUANTIZER)
    try:
        report()
        child.channel.send((path, output))
        if cause := child.result(str, report):
            raise _failure(stage, cause)
        output.replace(path)
    except EOFError:
        raise _failure(stage, f"its process {describe_exit(child.process.wait())}") from None
    finally:
        child.close()
        output.unlink(missing_ok=True)


def _failure(stage: str, cause: str) -> HearthError:
    return HearthError(f"{stage} failed: {cause}. Put :Q8_0 after the model's name to do without this step.")
