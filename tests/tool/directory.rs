//! Runs the tool in a temporary directory.

use std::{fs, process::Command};

use serde_json::Value;
use tempfile::TempDir;

pub const KETAMA: &str = env!("CARGO_BIN_EXE_ketama");

/// A temporary directory that holds a copy of the example fleet files.
pub struct TestDirectory(pub TempDir);

pub struct ScriptOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl TestDirectory {
    pub fn new() -> Self {
        let directory = Self(TempDir::new().unwrap());
        for example in
            fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/fleets")).unwrap()
        {
            let example = example.unwrap();
            fs::copy(example.path(), directory.0.path().join(example.file_name())).unwrap();
        }
        directory
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    /// Runs a Bash `script` in this directory, with `ketama` defined as the tool under test.
    pub fn run_script(&self, script: &str) -> ScriptOutput {
        let script = format!("ketama() {{ \"$KETAMA\" \"$@\"; }}; {script}");
        let mut shell = Command::new("bash");
        let output = shell
            .args(["-o", "pipefail", "-c", &script])
            .env("KETAMA", KETAMA)
            .current_dir(&self.0)
            .output()
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        ScriptOutput { exit_code: output.status.code().unwrap(), stdout, stderr }
    }

    /// Runs `script`, asserts that it succeeds, and returns its standard output.
    pub fn run_ok(&self, script: &str) -> String {
        let ScriptOutput { exit_code, stdout, stderr } = self.run_script(script);
        assert_eq!(exit_code, 0, "{script}: {stderr}");
        stdout
    }

    /// Runs `script` with `--json` appended, and parses each line of its output.
    pub fn run_json_lines(&self, script: &str) -> Vec<Value> {
        self.run_ok(&format!("{script} --json"))
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Returns the first value from [`Self::run_json_lines`].
    pub fn run_json(&self, script: &str) -> Value {
        self.run_json_lines(script).remove(0)
    }

    /// Returns the numeric `field` of the value from [`Self::run_json`].
    pub fn run_json_number(&self, script: &str, field: &str) -> f64 {
        self.run_json(script)[field].as_f64().unwrap()
    }
}

/// Returns a TOML fleet file with nodes `n0`, `n1` and so on, all of the same `weight`.
pub fn generate_fleet(node_count: u32, weight: u32) -> String {
    (0..node_count)
        .map(|index| format!("[[nodes]]\nname = 'n{index}'\nweight = {weight}\n"))
        .collect()
}
