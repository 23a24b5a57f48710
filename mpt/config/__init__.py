"""The config: strict YAML, validated without importing torch."""

from mpt.config.data import DataConfig
from mpt.config.distributed import DistributedConfig, ElCheConfig, SpeedHint, Worker
from mpt.config.intervals import Interval
from mpt.config.load import dump_config, load_config, parse_config, with_overrides
from mpt.config.log import LogConfig
from mpt.config.model import Lora, ModelConfig
from mpt.config.optimizer import Ema, Group, OptimizerConfig, ScheduleConfig
from mpt.config.precision import PrecisionConfig, ScalerConfig
from mpt.config.root import Config
from mpt.config.sources import FileSource
from mpt.config.targets import Target
from mpt.config.train import Best, CheckpointConfig, TrainConfig

__all__ = [
    "Best",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "DistributedConfig",
    "ElCheConfig",
    "Ema",
    "FileSource",
    "Group",
    "Interval",
    "LogConfig",
    "Lora",
    "ModelConfig",
    "OptimizerConfig",
    "PrecisionConfig",
    "ScalerConfig",
    "ScheduleConfig",
    "SpeedHint",
    "Target",
    "TrainConfig",
    "Worker",
    "dump_config",
    "load_config",
    "parse_config",
    "with_overrides",
]
