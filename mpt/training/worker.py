"""The process that torchrun starts."""

from mpt.worker.context import WorkerContext


def main() -> None:
    # Attached before torch is imported, so that a signal or an error during the import is handled.
    with WorkerContext.attach() as context:
        from mpt.devices.local import device_for
        from mpt.distributed.group import Group
        from mpt.distributed.rendezvous import join
        from mpt.training.run import train

        device = device_for(context.spec.device)
        context.read_peak_memory = lambda: device.used_memory()[1]
        join(context)
        context.finish(train(context.job, Group(), context))


if __name__ == "__main__":
    main()
