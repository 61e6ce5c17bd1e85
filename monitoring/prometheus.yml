# A whole configuration. To join an existing one, copy the job and the rule files.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml
  - alerts.yml

scrape_configs:
  # PerfbpfdDown looks for this name.
  - job_name: perfbpfd
    file_sd_configs:
      - files: [targets.yml]
