// Go's own answers, for comparison. It reads pairs of an expression and a text as JSON, and writes for each what the
// last group has, or null if nothing matches, or false if the expression is wrong.
package main

import (
	"encoding/json"
	"os"
	"regexp"
)

func answer(pattern, text string) interface{} {
	compiled, err := regexp.Compile(pattern)
	if err != nil {
		return false
	}
	if found := compiled.FindStringSubmatch(text); found != nil {
		return found[len(found)-1]
	}
	return nil
}

func main() {
	var pairs [][2]string
	var answers []interface{}
	json.NewDecoder(os.Stdin).Decode(&pairs)
	for _, pair := range pairs {
		answers = append(answers, answer(pair[0], pair[1]))
	}
	json.NewEncoder(os.Stdout).Encode(answers)
}
