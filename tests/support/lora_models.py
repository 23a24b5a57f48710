"""Users' models to put adapters on."""

from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv1d(2, 8, 1), nn.BatchNorm1d(8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, points):
        return self.head(self.block(self.norm(self.stem(points.view(-1, 2, 4))).transpose(1, 2)).mean(1))


def language_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def speech_model(folder):
    from transformers import AutoModelForSpeechSeq2Seq

    return AutoModelForSpeechSeq2Seq.from_pretrained(folder)


def step(model, batch):
    return model(input_ids=batch[0], labels=batch[0]).loss
