//! `understudy batch`.

use std::{collections::BTreeMap, fs, path::Path, process::Stdio};

use serde_json::{Value, json};
use understudy::testing::Behaviour;

use super::{
    command::{folder_for, outcome},
    *,
};

const BATCH: [&str; 4] = ["batch", "in.jsonl", "-o", "out.jsonl"];

fn echoing() -> FakeProvider {
    let fake = FakeProvider::start("a").unwrap();
    fake.respond_with(|call| match call.json()["messages"][0]["content"].as_str().unwrap_or_default() {
        "bad" => Behaviour::error(400, "roles must alternate"),
        text => Behaviour::answer(text).usage(1000, 500).delay(Duration::from_millis(2)),
    });
    fake
}

fn request(text: &str) -> Value {
    json!({"model": "chat", "messages": [{"role": "user", "content": text}], "max_tokens": 1000})
}

/// The output by input line, of which none may be there twice.
fn answers(folder: &Path) -> BTreeMap<u64, Value> {
    let text = fs::read_to_string(folder.join("out.jsonl")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let answers: BTreeMap<_, _> = lines.map(|line| (line["understudy"]["line"].as_u64().unwrap(), line)).collect();
    assert_eq!(answers.len(), text.lines().count());
    answers
}

fn text_of(line: &Value) -> &Value {
    &line["response"]["body"]["choices"][0]["message"]["content"]
}

#[test]
fn both_forms_are_answered_and_a_bad_line_gets_an_error_with_its_number() {
    let fake = echoing();
    let folder = folder_for(&fake, "rpm = 60\n[prices.chat]\ninput = 2\noutput = 8");
    let wrapped = json!({"custom_id": "mine", "method": "POST", "url": "/chat/completions", "body": request("one")});
    let input = format!("\u{feff}{wrapped}\r\n\r\n  {} \r\n{{broken\n{}", request("two"), request("bad"));
    fs::write(folder.path().join("in.jsonl"), input).unwrap();

    let (_, estimate) = outcome(folder.path(), &["batch", "in.jsonl", "--dry-run"]);
    assert!(estimate.contains("$0.024") && estimate.contains("3.0 s") && estimate.contains("line 4: "), "{estimate}");
    assert!(fake.received().is_empty());

    let (status, told) = outcome(folder.path(), &BATCH);
    assert!(status == 1 && told.contains("4 of 4 lines, 2 failed") && told.contains("$0.012"), "{told}");
    let lines = answers(folder.path());
    assert_eq!(
        [&lines[&1]["custom_id"], text_of(&lines[&1]), &lines[&3]["custom_id"], text_of(&lines[&3])],
        ["mine", "one", "line-3", "two"]
    );
    assert!(
        lines[&4]["error"]["message"].as_str().unwrap().starts_with("line 4: ")
            && lines[&5]["response"]["status_code"] == 400
    );
}

#[test]
fn it_resumes_its_own_output_and_touches_no_other_file() {
    let fake = echoing();
    let folder = folder_for(&fake, "");
    let input = folder.path().join("in.jsonl");
    let output = folder.path().join("out.jsonl");
    let requests = format!("{}\n{}\n", request("one"), request("two"));
    fs::write(&input, &requests).unwrap();
    for foreign in ["my notes", "{\"a\":1}\n", &requests] {
        fs::write(&output, foreign).unwrap();
        assert_eq!((outcome(folder.path(), &BATCH).0, fs::read_to_string(&output).unwrap()), (2, foreign.into()));
    }
    fs::remove_file(&output).unwrap();
    assert_eq!(outcome(folder.path(), &BATCH).0, 0);
    let whole = fs::read(&output).unwrap();
    fs::write(&output, &whole[..whole.len() - 9]).unwrap();
    assert_eq!((outcome(folder.path(), &BATCH).0, answers(folder.path()).len(), fake.requests().len()), (0, 2, 3));

    fs::write(&input, requests.replace("two", "2")).unwrap();
    let (status, told) = outcome(folder.path(), &BATCH);
    assert!(status == 2 && told.contains("has since changed"), "{told}");
}

/// `BATCH_LINES=100000` runs it at full size.
#[actix_rt::test]
#[ignore = "slow"]
async fn killed_five_times_it_gives_each_line_exactly_once() {
    let fake = echoing();
    let count = std::env::var("BATCH_LINES").map_or(3000, |count| count.parse().unwrap());
    let folder = folder_for(&fake, "");
    fs::write(
        folder.path().join("in.jsonl"),
        (1..=count).map(|n| format!("{}\n", request(&n.to_string()))).collect::<String>(),
    )
    .unwrap();
    for round in 1..=5 {
        let mut process =
            understudy(folder.path(), &BATCH).args(["--concurrency", "32"]).stderr(Stdio::null()).spawn().unwrap();
        let size = || fs::metadata(folder.path().join("out.jsonl")).map_or(0, |file| file.len());
        eventually("it gets further", async || size() > round * count * 60).await;
        process.kill().and_then(|()| process.wait()).unwrap();
    }
    assert_eq!(outcome(folder.path(), &BATCH).0, 0);
    let lines = answers(folder.path());
    assert!(
        lines.len() as u64 == count
            && lines.iter().all(|(number, line)| text_of(line).as_str() == Some(&number.to_string()))
    );
    assert!(fake.requests().len() as u64 <= count + 5 * 32, "only lines in hand at a kill are sent again");
}

#[test]
fn a_whole_answer_without_its_line_end_is_kept_and_a_changing_input_stops_the_run() {
    let fake = echoing();
    let folder = folder_for(&fake, "");
    let input = folder.path().join("in.jsonl");
    let output = folder.path().join("out.jsonl");
    fs::write(&input, format!("{}\n{}\n", request("one"), request("two"))).unwrap();
    assert_eq!(outcome(folder.path(), &BATCH).0, 0);
    fs::write(&output, fs::read_to_string(&output).unwrap().lines().next().unwrap()).unwrap();
    assert_eq!((outcome(folder.path(), &BATCH).0, answers(folder.path()).len(), fake.requests().len()), (0, 2, 3));

    fs::remove_file(&output).unwrap();
    fs::write(&input, format!("{}\r{}\r", request("one"), request("two"))).unwrap();
    assert!(outcome(folder.path(), &BATCH).1.contains("CR alone"));
    fs::write(&input, format!("{}\n{}\n", request("one"), request("two"))).unwrap();
    fake.respond_with(move |_| {
        fs::write(&input, "{}\n").unwrap();
        Behaviour::healthy()
    });
    let (status, told) = outcome(folder.path(), &[&BATCH[..], &["--concurrency", "1"]].concat());
    assert!(status == 1 && told.contains("the input changed"), "{told}");
}

#[actix_rt::test]
async fn a_line_with_side_effects_is_not_sent_again_after_a_kill() {
    let fake = FakeProvider::start("a").unwrap();
    fake.set(Behaviour::hang());
    let folder = folder_for(&fake, "");
    let mut with_side_effects = request("one");
    with_side_effects["background"] = true.into();
    fs::write(folder.path().join("in.jsonl"), format!("{with_side_effects}\n{}\n", request("two"))).unwrap();
    let mut killed = understudy(folder.path(), &BATCH).stderr(Stdio::null()).spawn().unwrap();
    eventually("both are sent", async || fake.requests().len() == 2).await;
    killed.kill().and_then(|()| killed.wait()).unwrap();

    fake.set(Behaviour::answer("done"));
    assert_eq!(outcome(folder.path(), &BATCH).0, 1);
    let lines = answers(folder.path());
    assert_eq!([&lines[&1]["error"]["code"], text_of(&lines[&2])], ["outcome_unknown", "done"]);
    assert!(fake.requests().len() == 3 && !folder.path().join("out.jsonl.sent").exists());
}
