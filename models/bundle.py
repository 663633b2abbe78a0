"""A bundle: the trained graphs and all that is needed to feed them, in one zip with no pickle."""

import io
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..data.errors import FeedloomError
from ..data.settings import Settings

FORMAT = 1


class Manifest(BaseModel):
    format: int = FORMAT
    feature_schema: int
    features: list[str]
    """The columns of the heavy ranker's `features` input."""
    light_features: list[str]
    """The columns of the light ranker's."""
    actions: list[str]
    """What `history_action` counts from 1. 0 is none, or an action that training did not know."""
    heads: list[str]
    """The actions that the heavy ranker predicts, in the order of its output."""
    encoder: str
    """See `encoder_name`."""
    best: Literal["light", "heavy"] = "heavy"
    trained_until: int
    """No row later than this shaped the models."""
    report: dict[str, Any] = {}
    """Metrics, and whatever else training has to say."""


def encoder_name(settings: Settings) -> str:
    text = settings.text
    return {"hashing": "hashing", "app": f"app/{text.dimension}"}.get(
        text.encoder, f"{text.model}/{text.dimension}"
    )


@dataclass
class Bundle:
    manifest: Manifest
    graphs: dict[str, bytes]
    """ONNX: `light` and `heavy`, and `post_tower` and `viewer_tower` if there was enough to train them."""

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("manifest.json", self.manifest.model_dump_json())
            for name, graph in self.graphs.items():
                archive.writestr(f"{name}.onnx", graph)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Bundle":
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:  # reading checks each file's CRC
                manifest = Manifest.model_validate_json(archive.read("manifest.json"))
                names = [name for name in archive.namelist() if name.endswith(".onnx")]
                graphs = {name.removesuffix(".onnx"): archive.read(name) for name in names}
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValidationError) as error:
            raise FeedloomError(
                f"the bundle is damaged ({str(error).splitlines()[0]}); train again", "bad_bundle"
            ) from None
        if manifest.format > FORMAT:
            raise FeedloomError(f"the bundle has format {manifest.format}; upgrade Feedloom", "bad_bundle")
        return cls(manifest, graphs)
