"""Makes checkpoints like those of an OpenMMLab training run, without training."""

import torch
from mmengine import Config, DefaultScope, MessageHub


def save_checkpoint(registry, config_path, scope):
    """Builds the config's model, saves it as epoch_1.pth and returns it."""
    with DefaultScope.overwrite_default_scope(scope):
        model = registry.build(Config.fromfile(config_path).model)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.1)
            module.weight.data.uniform_(0.5, 1)
    hub = MessageHub.get_instance("training")
    hub.update_scalar("train/loss", 0.5)
    state = model.state_dict()
    checkpoint = {
        "meta": {"epoch": 1, "mmengine_version": "0.10.7"},
        "state_dict": state,
        "message_hub": hub.state_dict(),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1).state_dict(),
        "ema_state_dict": {f"module.{name}": value * 0 for name, value in state.items()},
    }
    torch.save(checkpoint, "epoch_1.pth")
    return model.eval()
