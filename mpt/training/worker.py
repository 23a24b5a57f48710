"""The process that torchrun starts."""

from mpt.worker.context import WorkerContext
from mpt.worker.imports import import_hugging_face, importing


def main() -> None:
    # Attached before torch is imported, so that a signal or an error during the import is handled.
    with WorkerContext.attach() as context:
        with importing():
            from mpt.devices.local import device_for
            from mpt.distributed.group import Group
            from mpt.distributed.rendezvous import join
            from mpt.training.run import train

            import_hugging_face(context.job.config.model)

        device = device_for(context.spec.device)
        context.read_peak_memory = lambda: device.used_memory()[1]
        join(context)
        context.finish(train(context.job, Group(), context))


if __name__ == "__main__":
    main()
