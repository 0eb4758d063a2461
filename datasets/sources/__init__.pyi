from .detection import open_source as open_source
from .detection import require_source as require_source
from .items import Item as Item
from .items import Report as Report
from .items import Source as Source
from .registry import SOURCES as SOURCES
from .registry import CaptionedImage as CaptionedImage
from .registry import SourceReader as SourceReader
