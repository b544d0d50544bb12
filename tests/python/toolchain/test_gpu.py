import pytest
from cuda.bindings import driver

from tirx_sync.toolchain import gpu

Attribute = driver.CUdevice_attribute


def test_devices_are_described_from_the_drivers_attributes(monkeypatch):
    keys = (
        Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        Attribute.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED,
    )
    devices = [(b"A10\0 ", (8, 6, 0)), (b"B300\0", (10, 3, 1))]
    answers = {
        "cuInit": lambda flags: (0,),
        "cuDeviceGetCount": lambda: (0, len(devices)),
        "cuDeviceGet": lambda index: (0, devices[index]),
        "cuDeviceGetName": lambda size, device: (0, device[0]),
        "cuDeviceGetAttribute": lambda key, device: (0, device[1][keys.index(key)]),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(driver, name, answer)
    found = [(str(device), device.multicast) for device in gpu.visible.__wrapped__()]
    assert found == [("A10 (sm_86)", False), ("B300 (sm_103a)", True)]


@pytest.mark.requires_gpu
def test_the_gpus_are_those_that_torch_sees():
    import torch

    assert len(gpu.visible()) == torch.cuda.device_count()
    for index, device in enumerate(gpu.visible()):
        assert device.name == torch.cuda.get_device_name(index)
        assert divmod(device.arch.sm, 10) == torch.cuda.get_device_capability(index)
