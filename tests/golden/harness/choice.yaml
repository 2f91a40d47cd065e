task: choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: rows.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: endings
doc_to_target: label
metric_list:
  - metric: acc
