"""Data sets and file readers."""

from bulwarq.data.csv_output import csv_text
from bulwarq.data.dataset import Dataset
from bulwarq.data.inputs import read_inputs
from bulwarq.data.loader import load_audit_data, load_data
from bulwarq.data.moves import column_moves
from bulwarq.data.schema import Schema

__all__ = ["Dataset", "Schema", "column_moves", "csv_text", "load_audit_data", "load_data", "read_inputs"]
