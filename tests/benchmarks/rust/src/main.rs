//! The Rust baseline, on Leviath's own types.
//!
//! Each input line is `WORK<tab>REPEATS<tab>SOURCE<tab>TARGET`, and each output line is the mean
//! seconds for one repeat. Staying alive between lines lets the caller interleave its own rounds.

use leviath_core::run_archive::{fold, read_archive_lenient};
use leviath_core::run_meta::{ContextSnapshot, RunMeta, StageRecord};
use std::{error::Error, fs, hint::black_box, io, path::Path, time::Instant};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Outcome<T> = Result<T, Box<dyn Error>>;
type Run = (RunMeta, ContextSnapshot, Vec<StageRecord>);

fn read_run(folder: &Path) -> Outcome<Run> {
    let text = |name| fs::read_to_string(folder.join(name));
    Ok((
        serde_json::from_str(&text("meta.json")?)?,
        serde_json::from_str(&text("context.json")?)?,
        serde_json::from_str(&text("stages.json")?)?,
    ))
}

fn encode(run: &Run) -> Outcome<[(&'static str, String); 3]> {
    let (meta, context, stages) = black_box(run.clone());
    Ok([
        ("meta.json", serde_json::to_string_pretty(&meta)?),
        ("context.json", serde_json::to_string(&context)?),
        ("stages.json", serde_json::to_string_pretty(&stages)?),
    ])
}

fn save(run: &Run, folder: &Path) -> Outcome<()> {
    for (name, text) in encode(run)? {
        let temporary = folder.join(format!("{name}.tmp"));
        fs::write(&temporary, text)?;
        fs::rename(temporary, folder.join(name))?;
    }
    Ok(())
}

fn scan(root: &Path) -> Outcome<Vec<RunMeta>> {
    let mut runs: Vec<RunMeta> = Vec::new();
    for folder in fs::read_dir(root)? {
        let text = fs::read_to_string(folder?.path().join("meta.json"))?;
        runs.push(serde_json::from_str(&text)?);
    }
    runs.sort_by_key(|run| -run.started_at);
    Ok(runs)
}

fn mean_secs<T>(repeats: u32, work: impl Fn() -> Outcome<T>) -> Outcome<f64> {
    let start = Instant::now();
    for _ in 0..repeats {
        black_box(work()?);
    }
    Ok(start.elapsed().as_secs_f64() / f64::from(repeats))
}

fn main() -> Outcome<()> {
    for line in io::stdin().lines() {
        let line = line?;
        let [work, repeats, source, target] = line.split('\t').collect::<Vec<_>>()[..] else {
            return Err(format!("expected four fields: {line}").into());
        };
        let (repeats, source, target) = (repeats.parse()?, Path::new(source), Path::new(target));
        let secs = match work {
            "encode" => read_run(source).and_then(|run| mean_secs(repeats, || encode(&run))),
            "save" => read_run(source).and_then(|run| mean_secs(repeats, || save(&run, target))),
            "load" => {
                let text = fs::read_to_string(source.join("context.json"))?;
                mean_secs(repeats, || Ok(serde_json::from_str::<ContextSnapshot>(&text)?))
            }
            "fold" => mean_secs(repeats, || {
                let journal = fs::read(source.join("run.lvr"))?;
                Ok(fold(&read_archive_lenient(&mut journal.as_slice())?.1))
            }),
            "scan" => mean_secs(repeats, || scan(source)),
            _ => Err(format!("unknown work: {work}").into()),
        }?;
        println!("{secs}");
    }
    Ok(())
}
