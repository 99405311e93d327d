"""The ComfyUI nodes, one module or package per feature. The algorithms are in `tfdsr`."""

from comfy_api.latest import ComfyExtension, io

from .analyzer.node import FrequencyAnalyzerNode
from .apem.checkpoints import register_model_directory
from .apem.nodes import LoadAPEMNode, TrainAPEMNode
from .color_fix import ColorFixNode
from .degrade import DegradeNode
from .finish import FinishNode
from .guide.node import GuideNode
from .image_input.node import PictureNode
from .image_quality import ImageQualityNode
from .mini.nodes import MiniImageNode, MiniLoaderNode
from .model_patch.node import ModelPatchNode
from .pad import PadNode
from .reference.node import ReferenceModelNode
from .routes import register_routes
from .spectrum_report import SpectrumReportNode
from .timestep_controller import TimestepControllerNode
from .tuner import TunerNode
from .upscale import UpscaleNode


class TFDSRExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        register_model_directory()
        register_routes()
        return [
            UpscaleNode,
            ModelPatchNode,
            GuideNode,
            FinishNode,
            TimestepControllerNode,
            FrequencyAnalyzerNode,
            TunerNode,
            LoadAPEMNode,
            TrainAPEMNode,
            DegradeNode,
            ColorFixNode,
            SpectrumReportNode,
            ImageQualityNode,
            ReferenceModelNode,
            MiniLoaderNode,
            MiniImageNode,
            PictureNode,
            PadNode,
        ]
