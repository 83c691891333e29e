"""SFT on a sample of BANKING77, 8 rows a step. Both contenders make one pass over the same rows."""

from benchmarks.measure import Result, Setup, logged_steps, run_folder, step_times
from benchmarks.peer import lora, time_trainer, trl_arguments
from tunewright import Context, Job, Settings, train_adapter

ROWS = 8 * 24


def ours(setup: Setup) -> Result:
    with run_folder() as folder:
        options = setup.backend_options()
        train_adapter(
            folder,
            data=setup.banking77,
            model=setup.model,
            backend="torch",
            limit=ROWS,
            epochs=1,
            batch_size=8,
            rank=16,
            safeguard=False,  # only the steps are timed
            options=options,
        )
        return step_times([line["seconds"] for line in logged_steps(folder)])


def trl(setup: Setup) -> Result:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    with Context(Settings(data=str(setup.banking77), model=setup.model)) as context:
        job = Job(context)
        talks = [job.task.demonstration(example).messages for example in job.examples("train", ROWS)]
    rows = Dataset.from_list([{"prompt": talk[:-1], "completion": talk[-1:]} for talk in talks])
    with run_folder() as folder:
        config = SFTConfig(
            **trl_arguments(setup, str(folder)), num_train_epochs=1, train_sampling_strategy="group_by_length"
        )
        return time_trainer(SFTTrainer(setup.model, config, train_dataset=rows, peft_config=lora()))
