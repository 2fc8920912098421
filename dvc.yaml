# The pipeline. The Prefect flow reads it from here too, with any stage that you add.
stages:
  code:
    cmd: capsight stage code
    always_changed: true
    outs:
    - artifacts/code:
        persist: true
  generate:
    foreach: ${generate}
    do:
      cmd: capsight stage generate
      deps:
      - artifacts/code/generate.json
      params:
      - generate
      outs:
      - data/scenes
  prepare:
    cmd: capsight stage prepare
    deps:
    - ${data.path}
    - artifacts/code/prepare.json
    params:
    - data
    outs:
    - artifacts/prepared
    - artifacts/data_report
    metrics:
    - artifacts/prepare.json
  vocabulary:
    cmd: capsight stage vocabulary
    deps:
    - artifacts/prepared
    - artifacts/code/vocabulary.json
    params:
    - vocabulary
    - start_from
    outs:
    - artifacts/vocabulary
  tokenize:
    cmd: capsight stage tokenize
    deps:
    - artifacts/prepared
    - artifacts/vocabulary
    - artifacts/code/tokenize.json
    params:
    - tokenize
    outs:
    - artifacts/tokens
  pretrain:
    cmd: capsight stage pretrain
    deps:
    - artifacts/prepared
    - artifacts/vocabulary
    - artifacts/tokens
    - artifacts/code/pretrain.json
    params:
    - start_from
    - tokenize
    - images
    - model
    - optimizer
    - train
    outs:
    - artifacts/model
    - artifacts/training
    metrics:
    - artifacts/pretrain.json
  evaluate:
    foreach: ${evaluate}
    do:
      cmd: capsight stage evaluate "${key}"
      deps:
      - artifacts/model
      - ${item.data}
      - artifacts/code/evaluate@${key}.json
      params:
      - evaluate.${key}
      outs:
      - artifacts/evaluation/${key}
      metrics:
      - artifacts/evaluation/${key}.json
  register:
    cmd: capsight stage register
    deps:
    - artifacts/model
    - artifacts/training
    - artifacts/evaluation
    - artifacts/data_report
    params:
    - evaluate
    - registry
    outs:
    - artifacts/registered.json:
        cache: false
        persist: true
plots:
- loss:
    x: step
    y:
      artifacts/training/train.csv: loss
      artifacts/training/val.csv: loss
- learning_rate:
    x: step
    y:
      artifacts/training/lr.csv:
      - backbone
      - head
    y_label: rate
- throughput:
    x: step
    y:
      artifacts/training/train.csv: images_per_second
- artifacts/evaluation/captions/samples.png
