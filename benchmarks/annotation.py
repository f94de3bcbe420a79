"""Label one batch of FILE against the others, with all types and with some left out.

It prints the accuracy and the mixing before and after the query's weights are trained, and how
well the novelty score finds each type that the reference lacks. scvi-tools gets the settings of
its reference-mapping tutorial.
"""

import json
from pathlib import Path

import harness

parser = harness.parser(__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--query", required=True, help="the batch to label")
parser.add_argument("--batch-key", default="batch")
parser.add_argument("--label-key", default="cell_type")
parser.add_argument("--leave-out", nargs="*", default=[], help="types, one in each further run")
args = parser.parse_args()

job = {name: vars(args)[name] for name in ("file", "query", "batch_key", "label_key")}
job |= {"task": "annotate", "seed": 0}
runs = [("jaxscvi", None), *(("jaxscvi", label) for label in args.leave_out)]
results = {"hardware": harness.hardware()}
for library, left_out in runs + ([] if args.no_peer else [("scvi", None)]):
    name = library if left_out is None else f"without {left_out}"
    results[name] = harness.run_worker(args, job | {"library": library, "left_out": left_out})
    print(name, {k: round(v, 3) for k, v in results[name].items() if isinstance(v, float)})
args.out.mkdir(parents=True, exist_ok=True)
(args.out / f"annotation-{args.file.stem}.json").write_text(json.dumps(results, indent=1))
