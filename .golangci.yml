version: "2"
run:
  tests: true
linters:
  default: standard
  enable:
    - copyloopvar
    - errorlint
    - forbidigo
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
  settings:
    errcheck:
      exclude-functions:
        # Files that are written check Close explicitly.
        - golang.org/x/sys/unix.Close
    forbidigo:
      forbid:
        - pattern: ^(t|b|f|tb)\.Skip(f|Now)?$
          msg: use testenv.Skip, so that CI can refuse a skip that it did not expect
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling
    rules:
      # Only a bare io.EOF ends a stream. A wrapped one is a failure.
      - linters: [errorlint]
        source: '[!=]= io\.EOF'
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable:
    - gofmt
