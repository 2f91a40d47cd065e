task: generation
dataset_path: json
dataset_kwargs:
  data_files:
    test: rows.jsonl
test_split: test
output_type: generate_until
doc_to_text: text
doc_to_target: "{{endings[label]}}"
generation_kwargs:
  until: ["o", "\n"]
  max_gen_toks: 12
  do_sample: false
metric_list:
  - metric: exact_match
