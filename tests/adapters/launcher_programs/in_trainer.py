"""Trains a small ResNet with Hugging Face's Trainer, and prints the loss."""

import torch
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

torch.manual_seed(0)
model = ResNetForImageClassification(ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1]))
examples = [{"pixel_values": torch.randn(3, 64, 64), "labels": number % 2} for number in range(24)]
arguments = TrainingArguments("runs", num_train_epochs=1, use_cpu=True, save_strategy="no", report_to="none")
print(Trainer(model, arguments, train_dataset=examples).train().training_loss)
