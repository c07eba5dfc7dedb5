//! Random calls on a simulated disk give the answers that they give on a real one.

use crate::*;
use ringfence::buf::Pool;
use ringfence::fs::{self, File, Metadata, OpenOptions};
use ringfence_testkit::scratch;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const NAMES: [&str; 10] = ["a", "b", "c", "d", "a/a", "a/b", "b/a", "a/a/a", "a/../b", "c/./a"];
const CALLS: usize = 150;

struct Caller {
    root: PathBuf,
    random: fastrand::Rng,
    files: Vec<File>,
}

fn describe(it: Metadata) -> String {
    // File systems differ in the size and the links of a directory.
    format!("{:?} {:?}", it.file_type(), (!it.is_dir()).then(|| (it.len(), it.nlink())))
}

fn done<T>(_: T) -> String {
    String::new()
}

impl Caller {
    fn name(&mut self) -> &'static str {
        NAMES[self.random.usize(..NAMES.len())]
    }

    /// Returns the call and its answer.
    async fn call(&mut self, pool: Pool<'_>) -> String {
        let (name, other_name) = (self.name(), self.name());
        let (path, other) = (self.root.join(name), self.root.join(other_name));
        let (call, answer) = match self.random.u32(..26) {
            0..=3 => ("open", self.open(&path).await),
            4 | 5 => ("create_dir", fs::create_dir(path).await.map(done)),
            6 => ("create_dir_all", fs::create_dir_all(path).await.map(done)),
            7 => ("remove_dir", fs::remove_dir(path).await.map(done)),
            8 => ("remove_dir_all", fs::remove_dir_all(self.root.join(&name[..1])).await.map(done)),
            9 => ("remove_file", fs::remove_file(path).await.map(done)),
            10 | 11 => ("rename", fs::rename(path, other).await.map(done)),
            12 => ("hard_link", fs::hard_link(path, other).await.map(done)),
            // It cannot lead to the root or above, wherever it is moved.
            13 => ("symlink", fs::symlink(&other_name[..1], path).await.map(done)),
            14 => ("metadata", fs::metadata(path).await.map(describe)),
            15 => ("symlink_metadata", fs::symlink_metadata(path).await.map(describe)),
            16 => ("read_link", fs::read_link(path).await.map(|it| format!("{it:?}"))),
            17 => {
                let inside = |it: PathBuf| format!("{:?}", it.strip_prefix(&self.root));
                ("canonicalize", fs::canonicalize(path).await.map(inside))
            }
            18 => {
                let line = |it: &fs::DirEntry| format!("{:?} {:?}", it.file_name(), it.file_type());
                ("read_dir", fs::read_dir(path).await.map(|it| it.iter().map(line).collect()))
            }
            19 => ("read", fs::read(path).await.map(|it| format!("{it:?}"))),
            _ if self.files.is_empty() => ("nothing", Ok(String::new())),
            _ => self.call_on_a_file(pool).await,
        };
        format!("{call} {name} {other_name}: {:?}", answer.map_err(|error| error.kind()))
    }

    async fn open(&mut self, path: &Path) -> io::Result<String> {
        let mut chance = |percent| self.random.u32(..100) < percent;
        let options = OpenOptions::new().read(chance(80)).write(chance(80)).append(chance(15));
        let options = options.create(chance(60)).create_new(chance(15)).truncate(chance(15));
        let flags = if chance(15) { libc::O_NOFOLLOW } else { 0 };
        self.files.push(options.custom_flags(flags).open(path).await?);
        Ok(String::new())
    }

    async fn call_on_a_file(&mut self, pool: Pool<'_>) -> (&'static str, io::Result<String>) {
        let index = self.random.usize(..self.files.len());
        let (file, offset, len) =
            (&self.files[index], self.random.u64(..2000), self.random.u64(1..1200));
        let bytes = Vec::from_iter((0..len).map(|_| self.random.u8(1..)));
        match self.random.u32(..12) {
            0 | 1 => ("write", file.write_all_at(bytes, offset).await.map(done)),
            2 => ("append", file.append(bytes).await.map(|at| at.to_string())),
            3 => {
                let read = file.read_exact_at(pool, len as usize, offset).await;
                ("read_exact_at", read.map(|it| format!("{:?}", &*it)))
            }
            4 => ("set_len", file.set_len(offset).await.map(done)),
            5 => ("allocate", file.allocate(offset, len).await.map(done)),
            6 => ("punch_hole", file.punch_hole(offset, len).await.map(done)),
            7 => ("file metadata", file.metadata().await.map(describe)),
            8 => ("try_lock", file.try_lock().await.map(|()| String::new())),
            9 => ("try_lock_shared", file.try_lock_shared().await.map(|()| String::new())),
            10 => ("reserve", file.reserve(offset, len).await.map(done)),
            _ => ("close", Ok(done(self.files.swap_remove(index)))),
        }
    }
}

async fn answers(root: &Path, seed: u64) -> Vec<String> {
    fs::create_dir_all(root).await.unwrap();
    let (root, random) = (fs::canonicalize(root).await.unwrap(), fastrand::Rng::with_seed(seed));
    let (mut caller, mut answers) = (Caller { root, random, files: Vec::new() }, Vec::new());
    with_pool(async |pool| {
        for _ in 0..CALLS {
            answers.push(caller.call(pool).await);
        }
        Ok(answers)
    })
    .await
}

#[test]
fn random_calls_get_the_kernels_answers() {
    let real = Runtime::new().unwrap();
    sim::for_each_seed(ringfence_testkit::seeds(40), |seed| {
        let directory = scratch();
        let kernels = real.block_on(answers(&directory.join("root"), seed));
        let simulated = Runtime::builder().simulate(seed).build().unwrap();
        let ours = simulated.block_on(answers(Path::new("/some/root"), seed));
        for (index, (ours, kernels)) in ours.iter().zip(&kernels).enumerate() {
            assert_eq!(ours, kernels, "call {index}");
        }
    });
}
