# The pipeline, written once. The Prefect flow reads it from here too.
stages:
  generate:
    foreach: ${generate}
    do:
      cmd: capsight stage generate
      params: [generate]
      outs: [data/scenes]

  prepare:
    cmd: capsight stage prepare
    deps: ["${data.path}"]
    params: [data]
    outs: [artifacts/prepared, artifacts/data_report]
    metrics: [artifacts/prepare.json]

  vocabulary:
    cmd: capsight stage vocabulary
    deps: [artifacts/prepared]
    params: [vocabulary, start_from]
    outs: [artifacts/vocabulary]

  tokenize:
    cmd: capsight stage tokenize
    deps: [artifacts/prepared, artifacts/vocabulary]
    params: [tokenize]
    outs: [artifacts/tokens]

  pretrain:
    cmd: capsight stage pretrain
    deps: [artifacts/prepared, artifacts/vocabulary, artifacts/tokens]
    params: [start_from, tokenize, images, model, optimizer, train]
    outs: [artifacts/model, artifacts/training]
    metrics: [artifacts/pretrain.json]

  evaluate:
    foreach: ${evaluate}
    do:
      cmd: capsight stage evaluate "${key}"
      deps: [artifacts/model, "${item.data}"]
      params: ["evaluate.${key}"]
      outs: ["artifacts/evaluation/${key}"]
      metrics: ["artifacts/evaluation/${key}.json"]

  register:
    cmd: capsight stage register
    deps: [artifacts/model, artifacts/training, artifacts/evaluation]
    params: [evaluate, registry]
    outs:
      # Never pulled, and never restored from the run cache: each registry must really be told.
      - artifacts/registered.json: {cache: false, persist: true}

plots:
  - loss:
      x: step
      y:
        artifacts/training/train.csv: loss
        artifacts/training/val.csv: loss
  - learning_rate:
      x: step
      y:
        artifacts/training/lr.csv: [backbone, head]
      y_label: rate
  - throughput:
      x: step
      y:
        artifacts/training/train.csv: images_per_second
  - artifacts/evaluation/captions/samples.png
